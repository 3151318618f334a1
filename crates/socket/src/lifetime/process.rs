//! What fork and exit do to the sockets.

use super::handover::hand_over;
use super::standing::may_have_rdma_left;
use crate::common::{Common, Context, Share};
use crate::interface::Event;
use crate::kinds::Kind;
use crate::routes::service_thread;
use crate::socket::{Locked, SOCKETS, Socket};
use crate::standstill::{Standstill, View};
use runtime::critical::shielded;
use runtime::sole;
use runtime::table::Handle;
use shared::reason::Reason;
use smallvec::SmallVec;
use std::any::Any;
use sys::{Fd, kernel, process};

/// A descriptor of the socket that a new program would get.
pub(super) fn inheritable_fd(locked: &mut Locked) -> Option<Fd> {
    let numbers: SmallVec<[Fd; 2]> = locked.common().descriptors.numbers().into();
    // A vfork child may have put a file at the number, which must get none of our marks.
    let is_inherited = |fd| kernel::is_inheritable(fd) && (process::owns_memory() || kernel::is_socket(fd));
    numbers.into_iter().find(|&fd| is_inherited(fd) && locked.call_exactly(fd, |kind, cx| kind.is_at_descriptor(cx)))
}

/// Comes before anything that makes a process. If a dead peer has left bytes on a fast path, a new holder could hand the socket
/// over only by taking them away from the others. So the socket is replaced now, for all of them at once.
pub fn replace_sockets_of_dead_peers() {
    if !shm::has_segments() && !may_have_rdma_left() {
        return;
    }
    let unsettled = Standstill::select(|view| !is_settled(view.socket));
    for socket in &unsettled {
        let is_due = |kind: &mut Kind, cx: &mut Context| !cx.holders.has_others() && kind.has_bytes_of_dead_peer(cx);
        if socket.lock().call_on_any(is_due) && process::owns_memory() {
            hand_over(socket, socket.any_descriptor(), Reason::Closing);
        }
    }
}

/// Whether a fork need only count one more holder.
fn is_quiet(socket: &Socket, kind: &Kind, common: &Common) -> bool {
    kind.is_ready_for_fork(common) && is_settled(socket)
}

/// Whether the kernel is sure to have all of the socket's bytes.
fn is_settled(socket: &Socket) -> bool {
    socket.attachments().notifier().is_none() && socket.attachments().is_lane_settled()
}

/// Tells of `Event::PrepareFork` or `Event::PrepareExit`. Only a peer on another host has to be waited for.
pub fn announce(event: Event) {
    if may_have_rdma_left() {
        let sockets = Standstill::select(|view| !is_settled(view.socket));
        sockets.iter().for_each(|socket| socket.lock().call_on_any(|kind, cx| kind.on(cx, event)));
    }
}

/// What `prepare_fork` has found.
pub struct ForkPlan {
    /// The sockets that the rest of the fork must visit, in the order of their ids.
    pub busy: Vec<Handle<Socket>>,
    /// Some call has a handle to a socket, such as one that a forking signal handler has interrupted.
    has_calls: bool,
}

impl ForkPlan {
    /// Without other threads and calls, neither this process nor its child need walk over the sockets again.
    pub fn begin_standstill(&self) -> Standstill {
        if sole::is_sole() && !self.has_calls { Standstill::begin_with(&self.busy) } else { Standstill::begin() }
    }
}

/// Counts the child as a holder of every socket. The table must be frozen.
pub fn prepare_fork() -> ForkPlan {
    let mut has_calls = false;
    let mut sockets = Standstill::select(|View { socket, kind, common, handles }| {
        has_calls |= handles != lasting_handles(common);
        let is_quiet = is_quiet(socket, kind, common);
        if is_quiet {
            common.holders.add_child();
        }
        !is_quiet
    });
    let (count, mut shares) = (sockets.len(), None);
    sockets.retain(|socket| {
        socket.lock().call_on_any(|kind, cx| {
            kind.prepare_fork(cx, || shares.get_or_insert_with(|| Share::create(count)).as_mut().ok()?.next());
            !is_quiet(socket, kind, cx)
        })
    });
    ForkPlan { busy: sockets, has_calls }
}

/// Takes the locks that the sockets share with background threads.
pub fn hold_background_locks(sockets: &[Handle<Socket>]) -> impl Iterator<Item = Box<dyn Any>> {
    let locks: Vec<_> = sockets.iter().filter_map(|socket| socket.lock().kind().background_lock()).collect();
    locks.into_iter().map(|hold| hold())
}

pub fn hold_notifiers(sockets: &[Handle<Socket>]) -> impl Iterator<Item = Box<dyn Any>> {
    sockets.iter().filter_map(|socket| Some(socket.attachments().notifier()?.clone().hold()))
}

/// The handles of the table and of the epoll sets.
fn lasting_handles(common: &Common) -> usize {
    common.descriptors.numbers().len() + common.watchers.registrations().len()
}

/// The sockets that a child must put in order: those that a call, or the fork itself, was using.
pub fn select_in_child(standstill: Standstill) -> Vec<Handle<Socket>> {
    standstill.select_in_child(|view| view.handles != lasting_handles(view.common))
}

pub fn reset_in_child(sockets: Vec<Handle<Socket>>) {
    service_thread::reset_in_child();
    for socket in sockets {
        socket.lock().call_on_any(|kind, cx| {
            kind.on(cx, Event::Forked);
            // One handle is this loop's. The rest belonged to the parent's threads.
            let orphaned = socket.count().saturating_sub(lasting_handles(cx) + 1);
            cx.descriptors.set_orphaned_handles(orphaned);
        });
    }
}

/// In the child of `daemon`, whose parent ends inside libc without passing a hook.
pub fn release_parent() {
    SOCKETS.objects().iter().for_each(|socket| socket.lock().common().holders.release_parent());
}

/// Announces a hand-over to every socket.
pub fn prepare_hand_over(reason: Reason) {
    for socket in SOCKETS.objects() {
        let mut locked = socket.lock();
        let inheritable = socket.may_have_own_events().then(|| inheritable_fd(&mut locked)).flatten();
        let fd = inheritable.unwrap_or_else(|| locked.common().descriptors.any());
        locked.call_exactly(fd, |kind, cx| kind.on(cx, Event::PrepareHandOver(reason)));
    }
}

pub fn before_exit() {
    announce(Event::PrepareExit);
    SOCKETS.objects().iter().for_each(|socket| socket.lock().call_on_any(Kind::depart));
    shielded(service_thread::finish);
}
