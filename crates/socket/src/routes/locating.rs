//! Finds out where the other end of a busy connection is, and begins the rendezvous there.

use super::backoff::Backoff;
use super::rdma::may_find_link;
use crate::common::{Context, Probes};
use crate::interface::{Direction, Payload, Step, Write};
use libc::{MSG_DONTWAIT, MSG_NOSIGNAL};
use runtime::settings::settings;
use shm::rendezvous::{Ends, Failure, Folder, Rendezvous};
use std::net::IpAddr;
use std::time::Duration;
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, kernel, process};

/// A peer on this host, or on its RDMA fabric, answers sooner. On a longer path a probe is useless, and its late copies are likely.
const LONGEST_NEAR_ROUND_TRIP: Duration = Duration::from_millis(2);

/// Whether a probe could find more than the addresses tell.
fn may_need_first_probe(cx: &Context, addresses: Addresses) -> bool {
    let uses_shm = settings().transports.shm;
    if uses_shm && tcp::original_destination(cx.fd(), addresses).is_some() {
        return true;
    }
    let (has_folder, may_link) = (uses_shm && Folder::exists(), may_find_link(addresses));
    if !has_folder && !may_link {
        Probes::note_no_use();
    }
    (has_folder && !addresses.canonical().peer.ip().is_loopback()) || (may_link && !cx.preferences.saves_syn_for_us())
}

/// A busy host can be slow to answer a handshake, so a peer whose address is much like ours counts as near too.
fn is_near(fd: Fd, addresses: Addresses) -> bool {
    let Addresses { local, peer } = addresses.canonical();
    let is_neighbour = match (local.ip(), peer.ip()) {
        (IpAddr::V4(own), IpAddr::V4(other)) => own.octets()[..3] == other.octets()[..3],
        (IpAddr::V6(own), IpAddr::V6(other)) => own.octets()[..8] == other.octets()[..8],
        _ => false,
    };
    is_neighbour || tcp::least_round_trip(fd).is_none_or(|time| time <= LONGEST_NEAR_ROUND_TRIP)
}

/// Whether only our hooks can be looking at the socket, and no other send can come between.
fn is_unobserved(cx: &mut Context) -> bool {
    cx.holders.allow_new_lane()
        && !cx.holders.has_outsiders()
        && !cx.kernel.sent().has_call_under_way()
        && !cx.watchers.must_input_pass_kernel()
        && !cx.watchers.is_any_set_exposed()
        && process::owns_memory()
        && cx.read_options()
}

/// Serves a send on TCP while a probe is due. The driver lets the kernel send whatever is left.
#[cold]
pub fn send_probe(cx: &mut Context, write: &mut Write) -> Step {
    if write.call.flags() & !(MSG_DONTWAIT | MSG_NOSIGNAL) != 0 || write.remaining() == 0 || write.done() != 0 {
        return Step::UseKernel;
    }
    let Payload::Bytes(source) = write.payload() else { return Step::UseKernel };
    let is_requested = cx.kernel.probes().take_try();
    let is_wanted = Addresses::of(cx.fd())
        .is_ok_and(|addresses| (is_requested || may_need_first_probe(cx, addresses)) && is_near(cx.fd(), addresses));
    if !is_wanted || super::exclusion::excludes_connection(cx) || !is_unobserved(cx) {
        return Step::UseKernel;
    }
    let (fd, is_connector, queue) = (cx.fd(), cx.kernel.is_connector(), cx.attachments().error_queue());
    match cx.kernel.probes().send(fd, is_connector, queue, source) {
        Some(Ok(count)) => {
            // At once, or another thread's write could come into the middle of this one. An error stays for the next call.
            let has_rest = source.remaining() != 0 && kernel::events_now(fd, 0) == 0;
            let rest = if has_rest { kernel::send_now(fd, source, 0).unwrap_or(0) } else { 0 };
            cx.kernel.count(Direction::Send).add(count + rest);
            Step::Moved
        }
        // The kernel reports these only once.
        Some(Err(error @ (Errno::CONNRESET | Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH))) => {
            Step::Failed(error)
        }
        Some(Err(_)) | None => Step::UseKernel,
    }
}

/// Asks for a probe, and returns whether the connection should wait for it.
fn awaits_probe(backoff: &mut Backoff, cx: &mut Context) -> bool {
    cx.kernel.probes().request();
    backoff.wait_for_probe()
}

/// Begins the rendezvous within this network namespace. `None` means that it waits for a probe.
pub fn begin_here(backoff: &mut Backoff, cx: &mut Context, near: Addresses) -> Result<Option<Rendezvous>, Failure> {
    let Addresses { local, peer } = near.canonical();
    let (far, is_assumed) = match cx.kernel.probes().sighting() {
        Some(sighting) => (sighting.addresses.reversed(), false),
        // Without connection tracking there is no NAT. With it, the kernel tells only what the client has dialled.
        None => match tcp::original_destination(cx.fd(), near) {
            None => (near.reversed(), false),
            Some(_) if awaits_probe(backoff, cx) => return Ok(None),
            Some(dialled) => (Addresses { local: peer, peer: if dialled == peer { local } else { dialled } }, true),
        },
    };
    let begun = Rendezvous::begin(cx.fd(), Ends { near, far, is_assumed }, cx.holders.has_mailbox());
    if cx.kernel.is_connector() && (far != near.reversed() && begun.is_ok() || is_assumed && begun.is_err()) {
        Probes::note_need();
    }
    begun.map(Some)
}

/// Like `begin_here`, for a peer that was not found there.
pub fn begin_in_folder(backoff: &mut Backoff, cx: &mut Context) -> Result<Option<Rendezvous>, Failure> {
    let sighting = cx.kernel.probes().sighting();
    // A peer that has never written cannot have probed.
    if cx.kernel.received().bytes() == 0 || !Folder::exists() {
        return Err(Failure::NotLocal);
    }
    Probes::note_need();
    if !sighting.is_some_and(|sighting| sighting.is_exact) && awaits_probe(backoff, cx) {
        return Ok(None);
    }
    Rendezvous::begin_in_folder(sighting.ok_or(Failure::Unproven)?.numbers, cx.holders.has_mailbox()).map(Some)
}
