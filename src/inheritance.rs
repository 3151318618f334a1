//! Tells a new program that it has inherited sockets which it can adopt.
//!
//! The exec hooks add a variable to its environment, and its library takes that out again as it loads. So a program that
//! inherits none makes no system call to find out.

use super::adoption;
use libc::{c_char, c_int};
use socket::calls::origin::Passage;
use socket::descriptors::duplicated;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::CStr;
use std::io::Write;
use sys::buffer::is_plausible;
use sys::real::Strings;
use sys::{Fd, kernel};

/// Its value is the highest of their numbers.
const VARIABLE: &str = "RSRS_INHERITED=";
/// The copy of the environment lies on the stack, because a vfork child must leave nothing behind on its parent's heap.
const MOST_VARIABLES: usize = 510;

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

pub fn own_environment() -> Strings {
    // SAFETY: reads the pointer, as `execv` would.
    unsafe { environ }
}

/// # Safety
/// A plausible `environment` must be an array of C strings that ends with a null pointer, and stays as it is.
unsafe fn variables<'a>(environment: Strings) -> impl Iterator<Item = &'a CStr> + Clone {
    // SAFETY: the same contract as this function's.
    (0..).map_while(move |index| unsafe {
        let variable = is_plausible(environment).then(|| *environment.add(index))?;
        is_plausible(variable).then(|| CStr::from_ptr(variable))
    })
}

/// Wraps a call that replaces the program. `exec` is given the environment to pass.
///
/// # Safety
/// As for `variables`.
pub unsafe fn around_exec(environment: Strings, exec: impl Fn(Strings) -> c_int) -> c_int {
    socket::process::around_exec(|highest| match highest {
        // SAFETY: the same contract as this function's.
        Some(highest) => unsafe { announce(highest, environment, &exec) },
        None => exec(environment),
    })
}

/// Calls `exec` with `environment` and the variable, if the new program will load the library too.
///
/// # Safety
/// As for `variables`.
#[inline(never)]
unsafe fn announce(highest: Fd, environment: Strings, exec: &dyn Fn(Strings) -> c_int) -> c_int {
    // SAFETY: the same contract as this function's.
    let variables = unsafe { variables(environment) };
    let preloads_us =
        |it: &CStr| it.to_bytes().strip_prefix(b"LD_PRELOAD=").is_some_and(sys::process::names_own_library);
    if !variables.clone().any(preloads_us) || variables.clone().count() > MOST_VARIABLES {
        return exec(environment);
    }
    let (mut text, mut copy) = ([0; VARIABLE.len() + 12], [std::ptr::null::<c_char>(); MOST_VARIABLES + 2]);
    let _ = write!(&mut text[..], "{VARIABLE}{}", highest.0);
    let pointers = variables.map(CStr::as_ptr).chain([text.as_ptr().cast()]);
    copy.iter_mut().zip(pointers).for_each(|(slot, pointer)| *slot = pointer);
    exec(copy.as_ptr())
}

/// Runs as the library loads, before the program has threads.
#[cfg_attr(not(test), ctor::ctor(unsafe))]
#[cfg_attr(test, expect(dead_code))]
fn adopt_sockets() {
    let value_of = |(index, it): (usize, &'static CStr)| Some((index, it.to_str().ok()?.strip_prefix(VARIABLE)?));
    // SAFETY: no other thread changes the environment yet.
    let mut variables = unsafe { variables(own_environment()) }.enumerate();
    let Some((index, value)) = variables.find_map(value_of) else { return };
    // SAFETY: it moves the later pointers and the null one down, as `unsetenv` does. Shells define their own `unsetenv`.
    unsafe { environ.add(index).copy_from(environ.add(index + 1), variables.count() + 1) };
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum.unwrap_or(0);
    let highest = value.parse().unwrap_or(0).min(limit).min(c_int::MAX as u64);
    let mut adopted = BTreeMap::new();
    for (fd, file) in (3..=highest as c_int).map(Fd).filter_map(|fd| Some((fd, kernel::identity(fd).ok()?))) {
        match adopted.entry(file) {
            Entry::Occupied(first) => duplicated(*first.get(), fd),
            Entry::Vacant(first) => adoption::adopt(*first.insert(fd), Passage::Exec),
        }
    }
}
