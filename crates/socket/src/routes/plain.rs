//! The route on which every connection starts: kernel TCP, until it is busy enough to look for a fast path.

use super::backoff::Backoff;
use super::change::Change;
use super::rdma::may_find_link;
use super::services::ServiceScore;
use super::{exclusion, locating, peer_search, service_thread};
use crate::common::Context;
use crate::interface::{Direction, Event};
use runtime::process_mark::ProcessMark;
use runtime::settings::settings;
use runtime::{private, reserve};
use shared::reason::Reason;
use shm::rendezvous::{Failure, Rendezvous};
use std::net::Shutdown;
use sys::Errno;
use sys::tcp::{self, Addresses};

/// A peer on this host looks remote until it has accepted the connection, so a silent one gets a few quick tries.
const TRIES_IF_NOT_LOCAL: u8 = 12;

/// Starts to look for the peer, if the connection is fit for that.
pub fn step(backoff: &mut Backoff, cx: &mut Context) -> Option<Change> {
    if backoff.is_early() && !ServiceScore::of(cx).is_some_and(ServiceScore::is_promising) {
        backoff.wait_until_busy();
        return None;
    }
    if !cx.read_options() {
        backoff.retry_later();
        return None;
    }
    let Some(addresses) = addresses_if_fit(cx) else {
        backoff.retry_soon();
        return None;
    };
    match begin_rendezvous(backoff, cx, addresses) {
        Ok(None) => {}
        Ok(Some(rendezvous)) => {
            backoff.check_at_once();
            match rendezvous {
                // Most peers that do not come there are on another host.
                Rendezvous::InFolder(_) => backoff.explain(cx, Reason::PeerNotLocal),
                Rendezvous::Listening(_) | Rendezvous::Offered(_) => backoff.set_reason(Reason::NoPeerLibrary),
            }
            return Some(Change::Search(rendezvous));
        }
        // The service has clients elsewhere too, for which the early try was in vain.
        Err(Failure::NotLocal) if backoff.is_early() => {
            ServiceScore::of(cx).inspect(|service| service.note_waste());
            backoff.wait_until_busy();
        }
        // A link cannot be shared with other holders.
        Err(Failure::NotLocal) if may_find_link(addresses) && !cx.holders.allow_fast_path() => backoff.retry_later(),
        Err(Failure::NotLocal) if may_find_link(addresses) => match obstacle_to_rdma(cx) {
            None => return Some(Change::Dial(addresses)),
            Some(reason) => {
                backoff.retry_later();
                backoff.explain(cx, reason);
            }
        },
        Err(Failure::NotLocal) => {
            // The later tries are for an RDMA device that may yet appear.
            if backoff.failures() < TRIES_IF_NOT_LOCAL && cx.kernel.received().bytes() == 0 {
                backoff.retry_soon()
            } else {
                backoff.retry_later()
            }
            backoff.explain(cx, if settings().transports.shm { Reason::PeerNotLocal } else { Reason::Disabled });
        }
        Err(failure) => peer_search::note_failure(backoff, cx, failure),
    }
    None
}

/// `None` if the connection cannot leave TCP now. If it never can, it is demoted too.
fn addresses_if_fit(cx: &mut Context) -> Option<Addresses> {
    let fd = cx.fd();
    if !tcp::is_established(fd) || !cx.recount(Direction::Send) || !cx.recount(Direction::Receive) {
        return None;
    }
    let obstacle = match cx.kernel.has_seen_every_byte(fd) {
        _ if exclusion::excludes_connection(cx) => Reason::Excluded,
        Err(Errno::AGAIN | Errno::NOTCONN) => return None,
        Ok(false) if cx.holders.may_explain_counts() => {
            cx.reload_counts();
            return None;
        }
        Ok(false) | Err(_) => Reason::UnseenIo,
        // A socket can be connected to itself, and then has no peer to meet.
        Ok(true) => return cx.addresses().filter(|addresses| addresses.local != addresses.peer),
    };
    cx.demote(obstacle);
    None
}

/// What a lane could serve, and a link cannot.
fn obstacle_to_rdma(cx: &Context) -> Option<Reason> {
    (tcp::integer_option(cx.fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT) != Ok(1)).then_some(Reason::SocketOption)
}

/// `None` means that the connection waits for a probe.
fn begin_rendezvous(
    backoff: &mut Backoff,
    cx: &mut Context,
    addresses: Addresses,
) -> Result<Option<Rendezvous>, Failure> {
    reserve::refill()?;
    if private::is_crowded() {
        return Err(Errno::MFILE.into());
    }
    ProcessMark::current()?;
    if !settings().transports.shm {
        return Err(Failure::NotLocal);
    }
    if !service_thread::is_available() {
        return Err(Errno::AGAIN.into());
    }
    match locating::begin_here(backoff, cx, addresses) {
        Err(Failure::NotLocal) if !backoff.is_early() => {}
        begun => return begun,
    }
    // A connection that dials for RDMA never comes back here, so the folder gets one turn before that.
    let may_dial = may_find_link(addresses);
    if may_dial && backoff.has_missed_in_folder() {
        return Err(Failure::NotLocal);
    }
    locating::begin_in_folder(backoff, cx).map_err(|failure| match failure {
        Failure::Contended | Failure::Queued => failure,
        _ if may_dial => Failure::NotLocal,
        _ => failure,
    })
}

pub fn on(cx: &mut Context, event: Event) {
    match event {
        // A fast path that began later could not know of the shutdown.
        Event::Shutdown(_) if !tcp::is_unused(cx.fd()) => cx.demote(Reason::Closing),
        // Linux remembers the shutdown of a socket that has not connected yet.
        Event::Shutdown(Shutdown::Read | Shutdown::Both) => cx.watchers.keep_input_in_kernel(),
        // The kernel has all the bytes and all the state.
        Event::Shutdown(Shutdown::Write)
        | Event::Disconnect
        | Event::OptionSet { .. }
        | Event::Demote(_)
        | Event::PrepareHandOver(_)
        | Event::PrepareFork
        | Event::PrepareExit
        | Event::HandOver(_)
        | Event::UnseenWait
        | Event::SetExposed
        | Event::Fork
        | Event::Forked
        | Event::Renumber
        | Event::CloseDuringCall
        | Event::Close { .. }
        | Event::Exec { .. } => {}
    }
}
