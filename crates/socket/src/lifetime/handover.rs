//! Returns a socket to TCP before it goes where our hooks cannot follow.

use crate::common::Registration;
use crate::interface::{Event, KernelRole};
use crate::kinds::Kind;
use crate::socket::{Locked, Socket};
use runtime::log::warn;
use shared::reason::Reason;
use sys::{Fd, process};

/// The registrations that the hand-over may change. A vfork child shares the epoll sets with its parent, whose
/// descriptors stay as they are, so it changes none.
fn own_registrations(locked: &mut Locked) -> Vec<Registration> {
    if process::owns_memory() { locked.common().watchers.registrations().to_vec() } else { Vec::new() }
}

/// For a user that only writes, or that our hooks still serve. Unread bytes can then stay where they are.
pub fn demote(socket: &Socket, fd: Fd, reason: Reason) {
    let mut locked = socket.lock();
    let has_returned_to_kernel = locked.call_exactly(fd, |kind, cx| {
        if kind.is_at_descriptor(cx) {
            kind.on(cx, Event::HandOver(reason));
        }
        cx.attachments().notifier().is_some() && kind.readiness(cx, 0).kernel != KernelRole::Replaced
    });
    // The kernel socket goes back into its epoll sets now, because we may never see them waited on again.
    if has_returned_to_kernel {
        let registrations = own_registrations(&mut locked);
        drop(locked);
        registrations.iter().for_each(|registration| registration.set_suspended(socket.id(), false));
    }
}

/// For a user that reads the kernel socket. If the peer can no longer recall unread bytes, a socket that holds them takes
/// the real one's place. That works only for a stream that has ended. Any other is reset, unless its peer sends the bytes again.
pub fn hand_over(socket: &Socket, fd: Fd, reason: Reason) {
    demote(socket, fd, reason);
    let mut locked = socket.lock();
    if !locked.call_exactly(fd, |kind, cx| kind.is_at_descriptor(cx) && kind.has_stranded_bytes(cx)) {
        return;
    }
    let registrations = own_registrations(&mut locked);
    drop(locked);
    registrations.iter().for_each(|registration| registration.set_suspended(socket.id(), true));
    if let Err(error) = socket.lock().call_exactly(fd, Kind::replace_socket) {
        warn!("descriptor {}: cannot pass its unread bytes on: {error}", fd.0);
        // Under a seccomp filter our hooks still serve the reads. Any other user would read on behind a gap.
        if reason != Reason::Seccomp {
            let _ = rustix::net::connect_unspec(fd);
        }
    }
    registrations.iter().for_each(|registration| registration.set_suspended(socket.id(), false));
}

/// Whether another process holds the socket since a fork.
pub fn is_shared(socket: &Socket, fd: Fd) -> bool {
    socket.lock().call_exactly(fd, |kind, cx| {
        kind.refresh(cx);
        cx.holders.is_shared()
    })
}

/// Like `hand_over`, unless another process holds the socket. That one is its usual reader, and a stand-in would take the
/// bytes away from it.
pub fn hand_over_unless_shared(socket: &Socket, fd: Fd, reason: Reason) {
    if is_shared(socket, fd) { demote(socket, fd, reason) } else { hand_over(socket, fd, reason) }
}

/// `new` is a standard descriptor, or any that a vfork child has made.
pub fn hand_over_duplicate(socket: &Socket, new: Fd) {
    let reason = if new.0 <= 2 { Reason::Stdio } else { Reason::Exec };
    // A child that gets the socket as its output only writes, and must not take the unread bytes from its parent.
    let is_output = new.0 == 1 || new.0 == 2;
    if is_output && (!process::owns_memory() || is_shared(socket, new)) {
        demote(socket, new, reason);
    } else {
        hand_over(socket, new, reason);
    }
}
