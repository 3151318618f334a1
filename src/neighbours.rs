//! Other code in the process beside which a fast path would go wrong.

use shared::reason::Reason;
use std::arch::global_asm;
use sys::elf;
use sys::real::symbols::*;

#[derive(Clone, Copy)]
pub struct Neighbour {
    pub reason: Reason,
    /// Even a program that asks for rsockets cannot have them.
    pub excludes_rsockets: bool,
}

global_asm!(
    ".pushsection .data.rel.ro.rsrs_asan_init,\"aw\",@progbits",
    ".balign 8",
    ".weak __asan_init",
    ".globl rsrs_asan_init",
    ".hidden rsrs_asan_init",
    "rsrs_asan_init: .quad __asan_init",
    ".popsection",
);

pub fn has_address_sanitizer() -> bool {
    unsafe extern "C" {
        /// Zero unless some module defines the symbol.
        safe static rsrs_asan_init: usize;
    }
    rsrs_asan_init != 0
}

/// Sanitizers replace hundreds of libc's functions, among them this one, which nobody else has a use for. Their own
/// symbols are hidden if they are linked statically.
fn has_sanitizer() -> bool {
    unsafe extern "C" {
        fn ether_line();
    }
    !elf::c_library().contains(ether_line as *const () as usize)
}

/// Whether a library that comes after us replaces a transfer or a wait, as one for coroutines or tracing does. A fast path
/// would not call it.
fn has_later_hooks() -> bool {
    let transfers = [&read, &readv, &recv, &recvfrom, &recvmsg, &write, &writev, &send, &sendto, &sendmsg, &sendfile];
    let waits = [&poll, &ppoll, &select, &pselect, &epoll_wait, &epoll_pwait];
    let addresses = transfers.into_iter().chain(waits).filter(|it| it.exists()).map(|it| it.address().addr());
    let glibc = [elf::c_library(), elf::thread_library()];
    addresses
        .filter(|&address| !glibc.iter().any(|part| part.contains(address)))
        .any(|address| !is_idle_faketime(address))
}

/// libfaketime changes the waits only if its clock runs at another rate, which its setting gives after an `x`.
fn is_idle_faketime(address: usize) -> bool {
    std::env::var_os("FAKETIME").is_some_and(|setting| !setting.as_encoded_bytes().contains(&b'x'))
        && elf::find_in_modules(|module| module.contains(address).then(|| module.is_named(b"libfaketime")))
            == Some(true)
}

pub fn find() -> Option<Neighbour> {
    if has_sanitizer() {
        // The others see our copies but not our locks, nor what the kernel or a peer has written.
        return Some(Neighbour { reason: Reason::Sanitizer, excludes_rsockets: !has_address_sanitizer() });
    }
    has_later_hooks().then_some(Neighbour { reason: Reason::OtherHooks, excludes_rsockets: false })
}
