use std::path::Path;

/// Its number changes only if a program that was linked earlier would break. The tool looks for the
/// library under this name, in `crates/cli/src/installation.rs`.
const SONAME: &str = "librsrs.so.0";

fn main() -> std::io::Result<()> {
    // Signal, fork and exit handlers point into the library, so `dlclose` must leave it mapped.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    println!("cargo::rerun-if-changed=build.rs");

    // A program that is linked against the build folder looks for the soname there.
    let own_folder = std::env::var_os("OUT_DIR").unwrap_or_default();
    let build = Path::new(&own_folder).ancestors().find(|folder| folder.ends_with("build"));
    match build.map(|build| std::os::unix::fs::symlink("librsrs.so", build.with_file_name(SONAME))) {
        Some(Err(error)) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}
