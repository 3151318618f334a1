//! Tells from a program's file whether the library can help it.

use elf::ElfStream;
use elf::abi::{EM_AARCH64, EM_X86_64, PT_INTERP};
use elf::endian::AnyEndian;
use elf::file::Class;
use rustix::fs::{Access, Mode, access, getxattr};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

const OWN_MACHINE: u16 = if cfg!(target_arch = "aarch64") { EM_AARCH64 } else { EM_X86_64 };
/// How many `#!` interpreters in a chain the kernel follows.
const MOST_INTERPRETERS: usize = 5;

/// The file that `execvp` will run.
fn locate(name: &OsStr) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if name.as_bytes().contains(&b'/') {
        return Some(name.into()).filter(is_program);
    }
    let folders = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    std::env::split_paths(&folders).map(|folder| folder.join(name)).find(is_program)
}

fn read_at(file: &File, offset: u64) -> Vec<u8> {
    let mut bytes = vec![0; 256];
    let len = file.read_at(&mut bytes, offset).unwrap_or(0);
    bytes.truncate(len);
    bytes
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let start = read_at(&File::open(script).ok()?, 0);
    let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).map(OsStr::from_bytes);
    match words.next()? {
        first if Path::new(first).ends_with("env") => words.find_map(locate),
        first => locate(first),
    }
}

fn privilege(path: &Path) -> Option<&'static str> {
    let mode = Mode::from_raw_mode(path.metadata().ok()?.mode());
    if mode.contains(Mode::SUID) {
        Some("is set-uid, so the loader ignores the library unless the file's owner runs it")
    } else if mode.contains(Mode::SGID | Mode::XGRP) {
        Some("is set-gid, so the loader ignores the library unless it is run with the file's group")
    } else {
        let has_capabilities = getxattr(path, "security.capability", &mut [0u8; 64]).is_ok();
        has_capabilities.then_some("has file capabilities, so the loader ignores the library unless root runs it")
    }
}

const OTHER_ARCHITECTURE: &str = "is built for another architecture: its connections stay on TCP";
const MUSL: &str = "is built for musl, but the library needs glibc: its connections stay on TCP";

fn linkage(path: &Path) -> Option<&'static str> {
    let file = File::open(path).ok()?;
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    let is_go = [".go.buildinfo", ".note.go.buildid", ".gopclntab"]
        .iter()
        .any(|name| elf.section_header_by_name(name).is_ok_and(|section| section.is_some()));
    let loader = elf.segments().iter().find(|segment| segment.p_type == PT_INTERP);
    let is_musl = |offset| read_at(&file, offset).windows(8).any(|name| name == b"/ld-musl");
    match loader {
        _ if is_go => Some("is a Go program, whose system calls bypass libc: its connections stay on TCP"),
        None => Some("is statically linked, so it loads no library: its connections stay on TCP"),
        _ if elf.ehdr.class != Class::ELF64 || elf.ehdr.e_machine != OWN_MACHINE => Some(OTHER_ARCHITECTURE),
        Some(loader) if is_musl(loader.p_offset) => Some(MUSL),
        Some(_) => None,
    }
}

/// The program's file, or for a script that of its interpreter.
fn executable(name: &OsStr) -> Option<PathBuf> {
    std::iter::successors(locate(name), |path| interpreter(path)).take(1 + MOST_INTERPRETERS).last()
}

/// Whether the program's loader would fail or complain if it were given the library's own path.
pub fn rejects_library(name: &OsStr) -> bool {
    matches!(executable(name).and_then(|path| linkage(&path)), Some(OTHER_ARCHITECTURE | MUSL))
}

/// Why the library cannot help this program, if there is a reason.
pub fn obstacle(name: &OsStr) -> Option<String> {
    let path = executable(name)?;
    Some(format!("{} {}", path.display(), linkage(&path).or_else(|| privilege(&path))?))
}

/// Like `obstacle`, for the program that a process is running. A privileged one counts only if it has gained by that.
pub fn obstacle_of_running(pid: i32) -> Option<String> {
    let link = PathBuf::from(format!("/proc/{pid}/exe"));
    let is_secure = || {
        let words = std::fs::read(link.with_file_name("auxv")).unwrap_or_default();
        words.chunks(16).any(|pair| pair == [libc::AT_SECURE, 1].map(u64::to_ne_bytes).concat())
    };
    Some(format!(
        "{} {}",
        link.read_link().ok()?.display(),
        linkage(&link).or_else(|| privilege(&link).filter(|_| is_secure()))?
    ))
}
