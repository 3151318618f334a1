//! `cargo install` installs programs only, so a tool that it builds must carry the library inside.

use std::env;
use std::io::{Error, Result};
use std::path::{Path, PathBuf};
use std::process::Command;

/// A package cannot depend on another's `cdylib`, so this runs cargo once more.
fn build_library(workspace: &Path, folder: &Path) -> Result<PathBuf> {
    let variable = |name| env::var_os(name).ok_or_else(|| Error::other(format!("cargo has not set {name}")));
    let target = variable("TARGET")?;
    let mut cargo = Command::new(variable("CARGO")?);
    cargo.current_dir(workspace).args(["build", "--release", "--locked", "--package", "librsrs"]);
    cargo.arg("--target").arg(&target).arg("--target-dir").arg(folder);
    // A build folder that is shared with the outer cargo would be locked.
    cargo.env("CARGO_BUILD_BUILD_DIR", folder).env("CARGO_PROFILE_RELEASE_DEBUG", "0");
    match cargo.status()?.success() {
        true => Ok(folder.join(target).join("release/librsrs.so")),
        false => Err(Error::other("the library did not build")),
    }
}

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    let (workspace, embedded) = (Path::new("../..").canonicalize()?, folder.join("library"));
    // Cargo marks its own checkouts so. In any other, the library is built beside the tool.
    match workspace.join(".cargo-ok").exists() {
        true => std::fs::copy(build_library(&workspace, &folder.join("target"))?, embedded).map(drop),
        false => std::fs::write(embedded, []),
    }
}
