//! Finds the library, and preloads it.

mod cache;
mod embedded;
mod platforms;

use crate::output::Context;
use platforms::SONAME;
use rustix::fs::Mode;
use std::env::consts::ARCH;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// See `platforms.rs`.
const PLATFORM: &str = "$PLATFORM";
/// The loader has no way to quote these in a path.
const SYNTAX: &[u8] = b":;$";
const SPACES: &[u8] = b" \t\n";

#[derive(clap::Args)]
#[group(skip)]
pub struct Choice {
    /// Use this library instead of the one that came with the tool
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    library: Option<PathBuf>,
}

fn entries(list: &[u8]) -> impl Iterator<Item = &Path> {
    list.split(|byte| b" :\t\n".contains(byte))
        .filter(|entry| !entry.is_empty())
        .map(|entry| OsStr::from_bytes(entry).as_ref())
}

fn is_ours(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"librsrs.so"))
}

/// The library that `/etc/ld.so.preload` names, if any.
pub fn system_wide() -> Option<PathBuf> {
    let list = std::fs::read("/etc/ld.so.preload").ok()?;
    let expanded = |path: &Path| -> PathBuf {
        path.iter().map(|part| if part == PLATFORM || part == "${PLATFORM}" { ARCH.as_ref() } else { part }).collect()
    };
    entries(&list).filter(|path| is_ours(path)).map(expanded).find(|path| path.is_file())
}

/// Finds the library that came with this tool: inside it, beside it in the build folder, or where `scripts/install` puts it.
fn with_the_tool() -> Result<PathBuf, String> {
    let tool = std::env::current_exe().context("cannot find the tool's own file")?;
    if let Some(unpacked) = embedded::library(&tool) {
        return unpacked;
    }
    let prefix = tool.ancestors().nth(2).unwrap_or("/".as_ref());
    let folders = ["lib".into(), format!("lib/{ARCH}-linux-gnu"), "lib64".into()];
    let installed = folders.map(|folder| prefix.join(folder).join(SONAME));
    [tool.with_file_name("librsrs.so")].into_iter().chain(installed).find(|path| path.is_file()).ok_or_else(|| {
        let (tool, folder) = (tool.display(), prefix.join("lib"));
        format!("the library is neither beside {tool} nor in {}: name it with --library", folder.display())
    })
}

impl Choice {
    /// The library to preload: that of `--library`, else the system-wide one, else the tool's own. The system-wide
    /// one is loaded anyway, and two copies in one process would hook each other.
    pub fn find(&self) -> Result<PathBuf, String> {
        let Some(given) = &self.library else { return system_wide().map_or_else(with_the_tool, Ok) };
        let path = std::path::absolute(given).context(given.display())?;
        match path.metadata().context(path.display())?.is_file() {
            true => Ok(path),
            false => Err(format!("{} is not a file", path.display())),
        }
    }
}

fn joined<'a>(paths: impl Iterator<Item = &'a Path>) -> OsString {
    OsString::from_vec(paths.map(|path| path.as_os_str().as_bytes()).collect::<Vec<_>>().join(&b':'))
}

/// The folder through which `library` is harmless to programs which cannot load it, if it has come with one.
pub fn folder_for_all_programs(library: &Path) -> Option<PathBuf> {
    let file = library.canonicalize().ok()?;
    let leads_to_file = |folder: &PathBuf| {
        let mut links = platforms::names(ARCH).iter().map(|platform| folder.join(platform).join(SONAME));
        links.all(|link| link.canonicalize().is_ok_and(|target| target == file))
    };
    [file.parent()?.to_owned(), file.with_file_name("preload")].into_iter().find(leads_to_file)
}

fn has_any(path: &Path, bytes: &[u8]) -> bool {
    path.as_os_str().as_bytes().iter().any(|byte| bytes.contains(byte))
}

/// Whether every user can enter `folder`.
fn is_public(folder: &Path) -> bool {
    folder.ancestors().all(|path| path.metadata().is_ok_and(|it| Mode::from_raw_mode(it.mode()).contains(Mode::XOTH)))
}

/// The folder of `library`, and its name within that: the one for all programs, if there is one.
pub fn folder_and_name(library: &Path) -> (PathBuf, PathBuf) {
    match folder_for_all_programs(library) {
        Some(folder) => (folder, Path::new(PLATFORM).join(SONAME)),
        None => (library.parent().unwrap_or(library).into(), library.file_name().unwrap_or_default().into()),
    }
}

/// The path to give to the loader. It leads through a link if the library's own has characters that the loader acts on.
fn path_for_loader(library: &Path) -> Result<PathBuf, String> {
    let (mut folder, name) = folder_and_name(library);
    if has_any(&folder, &[SYNTAX, SPACES].concat()) {
        // Spaces have a way round, which is better than a link that the program cannot follow once it changes its user.
        let serves = |link: &PathBuf| has_any(&folder, SYNTAX) || is_public(link) || !is_public(&folder);
        folder = cache::link_to(&folder).ok().filter(|link| !has_any(link, SYNTAX) && serves(link)).unwrap_or(folder);
    }
    match has_any(&folder, SYNTAX) || (!name.starts_with(PLATFORM) && has_any(&name, SYNTAX)) {
        true => Err(format!("the loader cannot name {}, or a link to it in ~/.cache: move it", library.display())),
        false => Ok(folder.join(name)),
    }
}

/// The environment variables that add `library` to what is preloaded already. It goes last in `LD_PRELOAD`, because
/// a sanitizer's runtime must be first.
pub fn preloading(library: &Path) -> Result<Vec<(&'static str, OsString)>, String> {
    let library = &path_for_loader(library)?;
    let mut variables = Vec::new();
    let entry = match library.parent().zip(library.file_name()) {
        // The loader splits `LD_PRELOAD` at spaces, but not `LD_LIBRARY_PATH`. So the folder goes into the latter.
        Some((folder, name)) if has_any(library, SPACES) => {
            let others = std::env::var_os("LD_LIBRARY_PATH").filter(|others| !others.is_empty());
            variables.push(("LD_LIBRARY_PATH", joined([folder].into_iter().chain(others.iter().map(Path::new)))));
            name.as_ref()
        }
        _ => library.as_path(),
    };
    let present = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = entries(present.as_bytes()).filter(|path| !is_ours(path) && *path != entry);
    variables.push(("LD_PRELOAD", joined(others.chain([entry]))));
    Ok(variables)
}
