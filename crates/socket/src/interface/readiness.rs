//! What a socket tells a thread that waits for it.

use shm::Snapshot;
use shm::doorbell::Doorbell;
use std::os::fd::RawFd;
use sys::Fd;
use sys::clock::Ticks;

// poll and epoll give these bits the same values.
pub const INPUT: u32 = (libc::POLLIN | libc::POLLRDNORM) as u32;
pub const OUTPUT: u32 = (libc::POLLOUT | libc::POLLWRNORM) as u32;
/// The events that a wait reports without being asked for them.
pub const ALWAYS: u32 = (libc::POLLERR | libc::POLLHUP) as u32;

/// What the kernel socket can add to the events that the library knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelRole {
    /// Nothing, unless the peer has died. The wait may skip the system call.
    Quiet,
    /// It probably has events, so the wait must ask it now.
    Ask,
    /// We cannot tell, as for any descriptor that is not ours.
    Unknown,
    /// Its events say nothing about the program's bytes. The wait must ignore them, and sleep on the socket's
    /// `wake_fd` instead.
    Replaced,
}

/// What a sleeper polls in place of a kernel socket that is replaced.
#[derive(Clone, Copy)]
pub struct WakeFd {
    pub number: RawFd,
    /// Tells a socket's wakers apart. One that is made after the last has closed often gets the same number.
    pub serial: u32,
}

impl WakeFd {
    /// For a waker that no earlier one of its socket has preceded.
    pub fn first(number: RawFd) -> Self {
        Self { number, serial: 0 }
    }
}

/// What a thread can watch while it spins for the socket.
#[derive(Clone, Copy)]
pub enum SpinTarget {
    /// The next event comes through the kernel, so a spin would gain nothing.
    Nothing,
    /// Shared memory, which differs from `snapshot` as soon as there is input. Watching it takes no lock.
    /// `runs_apart` is false if the peer was last seen on our processor, and so cannot run while we spin.
    /// `has_bell` says that a doorbell could watch it instead.
    Memory { snapshot: Snapshot, runs_apart: bool, has_bell: bool },
    /// A completion queue. Only another `poll_ready` shows a change.
    Queue,
}

#[derive(Clone, Copy)]
pub struct Readiness {
    /// Events that the kernel may not know of.
    pub events: u32,
    pub kernel: KernelRole,
    /// Counters that change with each new input and output event. Edge-triggered epoll compares them.
    pub edges: [u64; 2],
    pub spin_target: SpinTarget,
    /// Another thread may take the completion that would have woken a sleeper, so sleepers must watch the gate.
    pub needs_gate: bool,
}

impl Readiness {
    /// For a socket that only the kernel knows anything about.
    pub const KERNEL_ONLY: Self = Self {
        events: 0,
        kernel: KernelRole::Unknown,
        edges: [0; 2],
        spin_target: SpinTarget::Nothing,
        needs_gate: false,
    };

    /// For a socket whose events all come from the library, before it has any.
    pub const REPLACED: Self = Self { kernel: KernelRole::Replaced, needs_gate: true, ..Self::KERNEL_ONLY };
}

impl From<rdma::RdmaReadiness> for Readiness {
    fn from(readiness: rdma::RdmaReadiness) -> Self {
        let events = u32::from(readiness.events.bits());
        // The kernel reports POLLRDNORM with POLLIN, and POLLWRNORM with POLLOUT.
        let with_twin = |bits: u32| if events & bits != 0 { bits } else { 0 };
        Self {
            events: events | with_twin(INPUT) | with_twin(OUTPUT),
            edges: [readiness.input_edge, readiness.output_edge],
            spin_target: SpinTarget::Queue,
            ..Self::REPLACED
        }
    }
}

/// What the caller of `poll_ready` will do if the socket is not ready.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// It returns or sleeps.
    Check,
    /// Like `Check`, just after the kernel has reported these events for the socket. They may stand for the FIN of a killed peer.
    KernelEvent(u32),
    /// It spins, and will call `prepare_sleep` before it sleeps. So the peer may use shared memory meanwhile.
    Spin,
    /// Like `Spin`, for a `poll` at this time. The socket then says `KernelRole::Ask` about once a millisecond,
    /// because a `poll` has no memory of its own of when it last looked for a dead peer.
    Poll(Ticks),
}

/// How a waiter that is about to stop checking a socket can hear of input that the kernel does not see.
pub enum Hearing<'a> {
    /// It cannot, so all input must pass through the kernel.
    KernelOnly,
    Poll(&'a mut Doorbell),
    /// `entry` is the registration's number in the program's `set`.
    Epoll {
        doorbell: &'a mut Doorbell,
        entry: u32,
        set: Fd,
    },
}
