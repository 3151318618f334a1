//! Descriptors that appear, multiply and close.

use super::handover::{hand_over, hand_over_duplicate};
use super::standing;
use crate::common::{Common, Preferences};
use crate::interface::Event;
use crate::kinds::{Inherited, Kind};
use crate::socket::{SOCKETS, Socket};
use libc::c_int;
use runtime::log::info;
use runtime::table::Handle;
use runtime::{reserve, signal};
use shared::reason::Reason;
use smallvec::SmallVec;
use sys::{Fd, process};

/// stdio reads and writes these without passing our hooks.
fn is_standard(fd: Fd) -> bool {
    fd.0 <= 2
}

/// Starts to follow a new TCP socket, if that is possible. `flags` are those of `socket` or `accept4`.
pub fn track(fd: Fd, flags: c_int, inherited: Inherited) -> Option<Handle<Socket>> {
    insert(fd, || {
        let pinned = inherited.pinned.or(is_standard(fd).then_some(Reason::Stdio)).or(standing::general_reason());
        let mut common = Common::new(fd, Preferences::new(flags, inherited.rdma));
        common.preferences.set_saves_syn_for_us(inherited.saves_syn_for_us);
        pinned.into_iter().for_each(|reason| common.holders.pin(reason));
        Socket::new(Kind::tcp(pinned), common, false)
    })
}

pub fn track_datagram(fd: Fd, flags: c_int, options: rdma::Options) -> Option<Handle<Socket>> {
    insert(fd, || {
        let mut common = Common::new(fd, Preferences::new(flags, Some(options)));
        common.holders.stop_tracking();
        Socket::new(Kind::datagram(), common, true)
    })
}

fn insert(fd: Fd, new_socket: impl FnOnce() -> Socket) -> Option<Handle<Socket>> {
    if standing::is_retired() || !process::owns_memory() {
        return None;
    }
    // The number's last socket may have been closed without passing our hooks.
    forget(fd);
    if reserve::refill().is_err() {
        info!("descriptor {} is not followed: path=tcp reason={}", fd.0, Reason::NoResources.code());
        return None;
    }
    let socket = SOCKETS.create(new_socket());
    SOCKETS.insert(fd.0, socket.clone()).then_some(socket)
}

/// `new` has just become another number for the socket at `fd`.
pub fn duplicated(socket: &Handle<Socket>, fd: Fd, new: Fd) {
    if !process::owns_memory() {
        return hand_over_duplicate(socket, new);
    }
    forget(new);
    socket.lock().common().descriptors.add(new);
    if !SOCKETS.insert(new.0, socket.clone()) {
        // There is no memory for the table's entry, so calls on `new` will go straight to the kernel.
        hand_over(socket, fd, Reason::HandedOver);
        socket.lock().common().descriptors.remove(new);
    } else if is_standard(new) {
        hand_over_duplicate(socket, new);
    }
}

/// Called just before `fd` is closed or replaced.
pub fn closing(fd: Fd) {
    if SOCKETS.contains(fd.0) && process::owns_memory() {
        release(fd, true);
    } else if let Some(socket) = SOCKETS.get(fd.0) {
        socket.lock().common().descriptors.note_closed_in_vfork();
    }
}

/// Drops what is known about a number that no longer refers to that socket.
pub fn forget(fd: Fd) {
    if SOCKETS.contains(fd.0) {
        release(fd, false);
    }
}

fn release(fd: Fd, is_still_open: bool) {
    let Some(socket) = SOCKETS.remove(fd.0) else { return };
    let (registrations, is_last) = socket.lock().call_exactly(fd, |_, cx| {
        (SmallVec::<[_; 1]>::from(cx.watchers.registrations()), cx.descriptors.numbers() == [fd])
    });
    for registration in registrations.iter().filter(|registration| is_last || registration.fd() == fd) {
        registration.closing(socket.id(), is_last);
    }
    let mut locked = socket.lock();
    let (kind, common) = locked.parts();
    common.descriptors.remove(fd);
    common.publish(kind.report(common));
    if !common.descriptors.numbers().is_empty() {
        return locked.call_on_any(|kind, cx| kind.on(cx, Event::Renumber));
    }
    if !is_last {
        // Another thread has closed the other descriptor meanwhile, and it did not think itself the last either.
        drop(locked);
        registrations.iter().for_each(|registration| registration.closing(socket.id(), true));
        locked = socket.lock();
    }
    let is_kept_open = locked.call_exactly(if is_still_open { fd } else { Fd(-1) }, |kind, cx| {
        // A call that only the kernel serves keeps the socket open by itself. One that is parked has left the kernel.
        let is_in_use = socket.may_have_own_events()
            && socket.count() > 1 + cx.descriptors.orphaned_handles() + signal::parked_calls();
        if is_in_use {
            kind.on(cx, Event::CloseDuringCall);
        }
        let fd = cx.fd();
        let is_kept_open = is_in_use && cx.descriptors.keep_open(fd);
        if !is_kept_open {
            kind.depart(cx);
        }
        is_kept_open
    });
    if is_kept_open {
        locked.call_on_any(|kind, cx| kind.on(cx, Event::Renumber));
    }
}
