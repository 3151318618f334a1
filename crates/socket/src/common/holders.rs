//! Which processes hold a socket. A fast path starts or resumes only while this process is the only one.

use super::share::Share;
use shared::reason::Reason;

#[derive(Default)]
pub struct Holders {
    /// Set from a fork until this process finds that it is the only holder again.
    share: Option<Box<Share>>,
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

    /// Whether no other process can have the socket.
    pub fn is_alone(&self) -> bool {
        self.share.is_none() && !self.is_untracked
    }

    /// Whether a fast path may start or resume.
    pub fn allow_fast_path(&self) -> bool {
        self.share.is_none() && !self.is_departing
    }

    #[inline(always)]
    pub fn is_departing(&self) -> bool {
        self.is_departing
    }

    pub fn has_others(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.has_other_holders())
    }

    /// Whether the counts cover every holder, so that the last one's close is sure to end the connection.
    pub fn are_all_counted(&self) -> bool {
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
        self.share = Some(Box::new(share));
    }

    /// Counts the child that is about to be forked.
    pub fn add_child(&self) {
        self.share.iter().for_each(|share| share.add_holder());
    }

    /// Releases the count of a parent that has ended without passing a hook.
    pub fn release_parent(&self) {
        self.share.iter().for_each(|share| share.release_parent());
    }

    /// Returns whether no other process holds the socket.
    pub fn depart(&mut self) -> bool {
        self.is_departing = true;
        self.share.as_mut().is_none_or(|share| share.release())
    }

    /// Undoes `depart`, after an `exec` that has failed.
    pub fn rejoin(&mut self, was_last: bool) {
        self.is_departing = false;
        self.share.iter_mut().for_each(|share| share.rejoin(was_last));
    }

    /// Takes the socket for this process if all others have let go. The caller reads what they left in the share,
    /// and then calls `Context::end_sharing`.
    pub fn take_if_sole(&self) -> bool {
        !self.is_departing && self.share.as_ref().is_some_and(|share| share.take_if_sole())
    }

    pub(super) fn drop_share(&mut self) {
        self.had_foreign_epoll_edit = self.has_foreign_epoll_edit();
        self.share = None;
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
