//! Gives fast paths up for the whole process: all of them where we cannot follow it, or a few for their descriptors.

use super::handover::hand_over_unless_shared;
use super::numbers::forget;
use super::process::prepare_hand_over;
use super::programs::before_spawn;
use super::standing;
use crate::common::{statistics, urings};
use crate::kinds::Kind;
use crate::routes::service_thread;
use crate::socket::SOCKETS;
use runtime::critical::shielded;
use shared::reason::Reason;
use sys::process;

/// Hands every socket over, and keeps later ones on TCP.
pub fn give_up(reason: Reason) {
    if standing::is_retired() {
        return;
    }
    // A vfork child is about to exec, and its parent is not affected.
    if !process::owns_memory() {
        before_spawn(true);
        return;
    }
    standing::set_general_reason(reason);
    urings::forget_all();
    prepare_hand_over(reason);
    let mut is_rdma_needed = false;
    for socket in SOCKETS.objects() {
        let numbers = socket.lock().common().descriptors.numbers().to_vec();
        let needs_rdma = socket.lock().kind().needs_rdma();
        is_rdma_needed |= needs_rdma;
        let Some(&fd) = numbers.first().filter(|_| !needs_rdma) else { continue };
        hand_over_unless_shared(&socket, fd, reason);
        if reason == Reason::Seccomp && socket.call(fd, Kind::is_kernels_alone) {
            numbers.into_iter().for_each(forget);
        }
    }
    // The filter may cover our threads too, so they end now.
    if reason == Reason::Seccomp {
        runtime::sole::end();
        statistics::retire(reason);
        shielded(service_thread::finish);
        if !is_rdma_needed {
            shielded(rdma::finish);
            standing::note_rdma_finished();
        }
    }
}

/// For a program that has run out of descriptors. Returns whether any of ours has closed.
pub fn shed_descriptors() -> bool {
    /// No call needs more than two descriptors, and each demotion frees at least one.
    const MOST_DEMOTIONS: usize = 2;
    let sockets = SOCKETS.objects();
    let shedding = |may_demote| {
        sockets.iter().filter(move |socket| socket.lock().call_on_any(|kind, cx| kind.shed_descriptors(cx, may_demote)))
    };
    shedding(false).count() + shedding(true).take(MOST_DEMOTIONS).count() != 0
}
