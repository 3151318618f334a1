//! This process's descriptors for one socket.

use rdma::verbs::Uninherited;
use runtime::thread;
use smallvec::SmallVec;
use std::os::fd::{AsFd, AsRawFd};
use sys::{Fd, process};

pub struct Descriptors {
    /// The program's numbers for the socket.
    numbers: SmallVec<[Fd; 2]>,
    /// A copy of the first of them, which is the only one that most calls need to compare. -1 if none is left.
    first: Fd,
    /// Keeps the socket open for calls that were under way at its last close, as Linux does. A forked child has
    /// none of those calls, so it must not inherit this.
    keeper: Option<Box<Uninherited>>,
    /// In a forked child: references to the socket that belong to threads of the parent, and are never dropped.
    orphaned_handles: usize,
    /// The thread whose vfork child has closed one of `numbers`, or zero. The child shares our tables with its
    /// parent, so it cannot take the number out of them.
    closed_in_vfork_of: usize,
    /// What an earlier route has left behind, and cannot close yet.
    retired: Option<Box<dyn Send>>,
}

impl Descriptors {
    pub(super) fn new(fd: Fd) -> Self {
        let numbers = SmallVec::from_elem(fd, 1);
        Self { numbers, first: fd, keeper: None, orphaned_handles: 0, closed_in_vfork_of: 0, retired: None }
    }

    pub fn numbers(&self) -> &[Fd] {
        &self.numbers
    }

    pub fn add(&mut self, fd: Fd) {
        self.numbers.push(fd);
        self.first = self.numbers[0];
    }

    pub fn remove(&mut self, fd: Fd) {
        self.numbers.retain(|known| *known != fd);
        self.first = self.numbers.first().copied().unwrap_or(Fd(-1));
    }

    /// Whether `fd` still refers to this socket for the caller, who may be a vfork child.
    #[inline(always)]
    pub fn contains(&mut self, fd: Fd) -> bool {
        if self.closed_in_vfork_of == thread::identity() {
            if !process::owns_memory() {
                return false;
            }
            self.closed_in_vfork_of = 0;
        }
        fd == self.first || self.is_duplicate(fd)
    }

    #[cold]
    fn is_duplicate(&self, fd: Fd) -> bool {
        self.numbers.contains(&fd)
    }

    /// A number that refers to this socket: `fd`, unless another thread has closed that.
    #[inline(always)]
    pub fn live(&self, fd: Fd) -> Fd {
        if fd == self.first || self.is_duplicate(fd) { fd } else { self.any() }
    }

    /// A number that refers to this socket, or -1 if none is left.
    #[cold]
    pub fn any(&self) -> Fd {
        let kept = || self.keeper.as_ref().map(|keeper| Fd(keeper.as_fd().as_raw_fd()));
        self.numbers.first().copied().or_else(kept).unwrap_or(Fd(-1))
    }

    pub fn note_closed_in_vfork(&mut self) {
        self.closed_in_vfork_of = thread::identity();
    }

    /// Copies `fd`, which is about to close, so that calls under way can go on. Returns whether that worked.
    pub fn keep_open(&mut self, fd: Fd) -> bool {
        self.keeper = rustix::io::fcntl_dupfd_cloexec(fd, 0).and_then(Uninherited::new).ok().map(Box::new);
        self.is_kept_open()
    }

    pub fn is_kept_open(&self) -> bool {
        self.keeper.is_some()
    }

    pub fn orphaned_handles(&self) -> usize {
        self.orphaned_handles
    }

    pub fn set_orphaned_handles(&mut self, count: usize) {
        self.orphaned_handles = count;
    }

    /// Drops `owner`, and so closes its descriptors, only together with the socket.
    pub fn retire(&mut self, owner: impl Send + 'static) {
        self.retired = Some(Box::new((self.retired.take(), owner)));
    }

    pub fn take_retired(&mut self) -> Option<Box<dyn Send>> {
        self.retired.take()
    }
}
