//! Which processes hold a socket, and what that leaves of its fast paths.
//!
//! | Other holders | Shared memory | RDMA |
//! |---|---|---|
//! | None | Yes | Yes |
//! | Forked ones, which have not used the socket | Yes | No |
//! | A forked one that has | No | No |
//! | Outsiders | Only for receiving, while they leave the socket alone | No |

use super::census::{self, Uptime};
use super::marks::{self, Mark, Passage};
use super::outsiders::Outsiders;
use rustix::fd::AsFd;
use shared::reason::Reason;
use shm::Segment;
use shm::mailbox::Mailbox;
use shm::share::{Programs, Share};
use std::cell::OnceCell;
use sys::{Fd, Result, process};

/// A program that is about to start with this process's inheritable sockets.
pub struct NewProgram {
    /// It replaces the caller, rather than being spawned by it.
    pub is_exec: bool,
    own_start: OnceCell<Uptime>,
    now: OnceCell<Uptime>,
}

impl NewProgram {
    pub fn new(is_exec: bool) -> Self {
        Self { is_exec, own_start: OnceCell::new(), now: OnceCell::new() }
    }
}

#[derive(Default)]
pub struct Holders {
    /// Set from a fork until this process finds that it is the only holder again.
    share: Option<Box<Share>>,
    /// Stays set when they have gone. One of them may have passed the socket to a process that we cannot find, so each
    /// send goes on comparing its count with the kernel's.
    outsiders: Option<Box<Outsiders>>,
    /// Whether either of the two is set.
    has_company: bool,
    /// Processes may hold the socket that no share counts, since forks no longer give it one.
    is_untracked: bool,
    /// Another process edited the socket's epoll registration after a fork. Stays set when that process has gone.
    had_foreign_epoll_edit: bool,
    /// This process is letting go of the socket, by `close`, `exec` or `exit`.
    is_departing: bool,
}

impl Holders {
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.share.is_some()
    }

    /// Whether another process holds the socket, or ever may.
    #[inline(always)]
    pub fn has_company(&self) -> bool {
        self.has_company
    }

    /// Whether an outsider may still hold the socket.
    #[inline]
    pub fn has_outsiders(&self) -> bool {
        self.outsiders.as_ref().is_some_and(|outsiders| outsiders.reason().is_some())
    }

    /// Whether no other process can have the socket.
    pub fn is_alone(&self) -> bool {
        self.share.is_none() && !self.is_untracked && !self.has_outsiders()
    }

    /// Whether any fast path may start or resume.
    pub fn allow_fast_path(&self) -> bool {
        self.share.is_none() && !self.is_departing && !self.has_outsiders()
    }

    /// Whether a lane may resume.
    pub fn allow_lane(&self) -> bool {
        !self.is_departing
            && self.share.as_ref().is_none_or(|share| share.is_only_user())
            && self.outsiders.as_ref().is_none_or(|outsiders| outsiders.reason().is_none() || outsiders.may_receive())
    }

    /// Whether the connection may get a lane. Each forked holder must be able to get the segment, or it could not recall.
    pub fn allow_new_lane(&self) -> bool {
        self.allow_lane() && self.share.as_ref().is_none_or(|share| share.mailbox.is_some() && !share.is_mailbox_shut())
    }

    /// Why the other holders keep the connection on TCP, if it is there.
    pub fn obstacle(&self) -> Option<Reason> {
        let outsiders = self.outsiders.as_ref().and_then(|outsiders| outsiders.reason());
        outsiders.or(self.is_shared().then_some(Reason::SharedAfterFork))
    }

    /// Whether a difference from the kernel's byte counts may be another holder's doing.
    pub fn may_explain_counts(&self) -> bool {
        self.has_outsiders() || self.share.as_ref().is_some_and(|share| share.has_had_several_users())
    }

    #[inline(always)]
    pub fn is_departing(&self) -> bool {
        self.is_departing
    }

    pub fn has_others(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.has_others())
    }

    /// Whether the counts cover every holder, so that the last one's close is sure to end the connection.
    pub fn are_all_counted(&self) -> bool {
        self.are_forks_counted() && !self.has_outsiders()
    }

    fn are_forks_counted(&self) -> bool {
        !self.is_untracked && self.pinned_by_any().is_none()
    }

    pub fn stop_tracking(&mut self) {
        self.is_untracked = true;
    }

    /// Tells the other holders that the socket is on TCP for good.
    pub fn pin(&mut self, reason: Reason) {
        self.stop_tracking();
        self.share.iter().for_each(|share| share.pin(reason));
    }

    pub fn pinned_by_any(&self) -> Option<Reason> {
        self.share.as_ref()?.pinned()
    }

    pub fn set_share(&mut self, share: Share) {
        (self.share, self.has_company) = (Some(Box::new(share)), true);
    }

    /// Counts the child that is about to be forked.
    pub fn add_child(&self) {
        self.share.iter().for_each(|share| share.add_holder());
    }

    /// Releases the count of a parent that has ended without passing a hook.
    pub fn release_parent(&self) {
        self.share.iter().for_each(|share| share.release_parent());
    }

    /// Returns whether no other process holds the socket, apart from outsiders.
    pub fn depart(&mut self) -> bool {
        self.is_departing = true;
        let is_last = self.share.as_mut().is_none_or(|share| share.release());
        self.follow_programs();
        is_last
    }

    /// Undoes `depart`, after an `exec` that has failed.
    pub fn rejoin(&mut self) {
        self.is_departing = false;
        self.share.iter_mut().for_each(|share| share.rejoin());
    }

    /// Takes the socket for this process if all others have let go. The caller reads what they left in the share,
    /// and then calls `Context::end_sharing`.
    pub fn take_if_sole(&self) -> bool {
        !self.is_departing && self.share.as_ref().is_some_and(|share| share.take_if_sole())
    }

    pub(super) fn drop_share(&mut self) {
        self.had_foreign_epoll_edit = self.has_foreign_epoll_edit();
        (self.share, self.has_company) = (None, self.outsiders.is_some());
    }

    /// Tells the other holders that this process is changing the socket's registration in a set that they have too.
    pub fn note_epoll_edit(&self) {
        self.share.iter().for_each(|share| share.note_epoll_edit());
    }

    /// Whether a child can simply be counted in. It would take a recorded epoll edit for news, although it inherits the
    /// edited set, so the share must first be renewed if the other holders have gone.
    pub fn can_pass_share_on(&self) -> bool {
        self.is_shared() && !self.share.as_ref().is_some_and(|share| share.has_epoll_edit())
    }

    /// Whether another process has changed the socket's registration in a forked epoll set. The socket may then be in
    /// one of our sets without our knowledge.
    pub fn has_foreign_epoll_edit(&self) -> bool {
        self.had_foreign_epoll_edit || self.share.as_ref().is_some_and(|share| share.has_foreign_epoll_edit())
    }
}

/// The lane of a socket that is shared after a fork.
impl Holders {
    /// Comes before each use of the socket. It makes this process the owner or a guest, and returns whether it was neither.
    pub fn note_use(&mut self) -> bool {
        self.share.as_mut().is_some_and(|share| share.note_use())
    }

    /// Keeps guests out until `end_attach`. Fails if the lane may not resume after all.
    pub fn begin_attach(&mut self) -> bool {
        if !self.share.as_ref().is_none_or(|share| share.begin_attach()) {
            return false;
        }
        // A guest may have come, started a program and gone since the caller has asked.
        let is_allowed = !self.follow_programs() && self.pinned_by_any().is_none();
        if !is_allowed {
            self.end_attach();
        }
        is_allowed
    }

    /// Returns false if a guest has come meanwhile, so that the lane must pause again.
    pub fn end_attach(&self) -> bool {
        self.share.as_ref().is_none_or(|share| share.end_attach())
    }

    /// For a share that no other process has yet. Returns whether it has worked.
    pub(super) fn open_mailbox(&mut self) -> bool {
        self.share.iter_mut().for_each(|share| share.mailbox = Mailbox::create().ok());
        self.has_mailbox()
    }

    #[inline]
    pub fn has_mailbox(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.mailbox.is_some())
    }

    /// Gives the other holders the segment of a new lane, and returns whether they can all get it.
    pub(super) fn post(&self, segment: &Segment, file: impl AsFd) -> bool {
        let Some(share) = self.share.as_ref().filter(|share| share.claim_mailbox()) else {
            return false;
        };
        share.mailbox.as_ref().is_some_and(|mailbox| mailbox.post(segment, file).is_ok()) && share.note_posted()
    }

    /// The segment that another holder has posted, if one has.
    pub(super) fn fetch(&mut self) -> Option<Result<Segment>> {
        let mailbox = self.share.as_mut().filter(|share| share.is_posted())?.mailbox.as_mut()?;
        // A vfork child would close only its own copy, and its parent would forget the number.
        if process::owns_memory() {
            mailbox.make_room();
        }
        Some(mailbox.fetch())
    }

    /// Makes sure that no segment is posted after the next `fetch`.
    pub fn shut_mailbox(&self) {
        self.share.iter().for_each(|share| share.shut_mailbox());
    }

    pub(super) fn close_mailbox(&mut self) -> Option<Mailbox> {
        self.share.as_mut()?.mailbox.take()
    }
}

/// Outsiders.
impl Holders {
    fn outsiders(&mut self) -> &mut Outsiders {
        self.has_company = true;
        self.outsiders.get_or_insert_default()
    }

    /// The outsiders, while any may hold the socket.
    pub(super) fn present_outsiders(&mut self) -> Option<&mut Outsiders> {
        self.outsiders.as_deref_mut().filter(|outsiders| outsiders.reason().is_some())
    }

    /// For a socket that this process has adopted.
    pub fn note_arrival(&mut self, passage: Passage) {
        self.outsiders().note_arrival(passage);
        // A program without the library may have run in this process before us, and forked.
        if passage == Passage::Exec {
            self.outsiders().add_programs(Programs { since: census::own_start(), count: Programs::SPAWNED });
        }
    }

    /// Comes before `program` starts with the socket at `fd`.
    pub fn before_program(&mut self, fd: Fd, is_connector: bool, program: &NewProgram) {
        self.outsiders().before_program(fd);
        // The other holders can find a child of ours only if they look at us too.
        let since = match program.is_exec || self.is_shared() {
            true => *program.own_start.get_or_init(census::own_start),
            false => *program.now.get_or_init(census::uptime),
        };
        let mut count = Programs::SPAWNED;
        if program.is_exec {
            // A search of the `PATH` tries several execs, which start one program.
            count = marks::find_offer(fd, Passage::Exec, true).is_none().into();
            marks::offer(fd, Passage::Exec, is_connector);
        }
        let programs = Programs { since, count };
        match &self.share {
            Some(share) => share.add_programs(programs),
            None => self.outsiders().add_programs(programs),
        }
        self.follow_programs();
    }

    /// Learns of the programs that any holder has started, and returns whether there were new ones.
    pub fn follow_programs(&mut self) -> bool {
        let programs = self.share.as_mut().and_then(|share| share.take_new_programs());
        programs.map(|programs| self.outsiders().add_programs(programs)).is_some()
    }

    /// Comes before the socket at `fd` is sent with `SCM_RIGHTS`, and so before it is handed over.
    pub fn before_message(&mut self, fd: Fd, is_connector: bool) {
        let are_others_known = self.are_forks_counted() && !self.is_shared();
        self.outsiders().before_message(fd, are_others_known);
        marks::offer(fd, Passage::Message, is_connector);
    }

    /// The socket goes where no count can follow, other than by a message.
    pub fn note_hand_over(&mut self) {
        self.outsiders.iter_mut().for_each(|outsiders| outsiders.note_hand_over());
    }

    /// Whether another program may go on with the socket, and want a lane of its own.
    pub fn may_have_successor(&self) -> bool {
        self.outsiders.as_ref().is_some_and(|outsiders| outsiders.was_sent() || outsiders.reason().is_some())
    }

    /// Tells that program that it is the only holder, if it is. Called once `depart` has returned true.
    pub fn release_to_successor(&self, fd: Fd) {
        self.outsiders.iter().for_each(|outsiders| outsiders.release(fd, self.are_forks_counted()));
    }

    /// Undoes that, after an `exec` that has failed.
    pub fn withdraw_release(&self, fd: Fd) {
        Mark::Released(Passage::Exec).clear(fd);
    }
}
