//! A listener that takes connections over RDMA as well as over TCP.

use crate::blocking::wait_for;
use crate::notifier::Notifier;
use crate::readiness::{INPUT, Kernel, Outlook};
use crate::{Original, Socket};
use rdma::Observer;
use runtime::critical::shielded;
use runtime::log::info;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use sys::memory::Mapping;
use sys::{Errno, Fd, Result, kernel, tcp};

pub struct Listening {
    /// `None` in a forked child that could not take the RDMA port over.
    listener: Option<Arc<Shielded>>,
    duty: Arc<Duty>,
    backlog: u32,
    /// On iWARP the RDMA listener has the TCP port.
    pub is_only_one: bool,
}

struct Shielded(Option<rdma::Listener>);

impl Drop for Shielded {
    fn drop(&mut self) {
        shielded(|| self.0 = None);
    }
}

/// Who accepts. RDMA connections cannot cross a fork, so if a server leaves accepting to its
/// children, they must be refused and come again over TCP.
struct Duty {
    notifier: Arc<Notifier>,
    is_served_here: AtomicBool,
    /// One word, set by a child that serves the listener.
    served_by_child: Mapping,
    /// A thread is between finding the kernel's queue ready and accepting from it.
    is_accepting: AtomicBool,
}

impl Observer for Duty {
    fn changed(&self) {
        self.notifier.changed();
    }

    fn is_welcoming(&self) -> bool {
        self.is_served_here.load(Acquire) || self.served_by_child.words()[0].load(Acquire) == 0
    }
}

struct Turn<'a>(&'a AtomicBool);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

pub enum Accepted {
    Kernel(usize),
    Direct(rdma::Stream),
}

impl Socket {
    /// Listens on RDMA at the kernel socket's address. False means TCP alone.
    pub(crate) fn listen_direct(&self, fd: Fd, backlog: u32, is_only_one: bool) -> bool {
        let Some(options) = self.state.lock().rdma_first.clone() else { return false };
        let Ok(address) = self.rdma_address(fd) else { return false };
        let v6_only = address.is_ipv6() && tcp::integer_option(fd, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY) == Ok(1);
        let listen = || {
            if !rdma::has_device() {
                return Err(Errno::NODEV);
            }
            let duty = Arc::new(Duty {
                notifier: self.notifier().ok_or(Errno::MFILE)?.clone(),
                is_served_here: false.into(),
                served_by_child: Mapping::shared(size_of::<u32>())?,
                is_accepting: false.into(),
            });
            let listener =
                rdma::Listener::bind(address, backlog, &rdma::Options { v6_only, ..*options }, duty.clone())?;
            Ok(Listening { listener: Some(Arc::new(Shielded(Some(listener)))), duty, backlog, is_only_one })
        };
        match shielded(listen) {
            Ok(listening) => {
                let notifier = listening.duty.notifier.clone();
                let replaced = self.state.lock().listening.replace(Box::new(listening));
                drop(replaced);
                notifier.changed();
                true
            }
            Err(error) => {
                info!("listening on {address} over TCP alone: no RDMA listener: {error}");
                false
            }
        }
    }

    /// Programs such as rstream size their buffers after `listen`.
    pub fn pass_options_to_listener(&self) {
        let state = self.state.lock();
        let listener = state.listening.as_ref().and_then(|listening| listening.listener.clone());
        if let (Some(listener), Some(options)) = (listener, state.rdma_first.clone()) {
            drop(state);
            listener.0.iter().for_each(|listener| listener.set_options(&options));
        }
    }

    /// Runs `body` on the RDMA listener, as the process that serves it.
    fn serve<R>(&self, fd: Fd, body: impl FnOnce(&rdma::Listener, &Duty, bool) -> R) -> Option<R> {
        self.notifier.get()?;
        let mut state = self.state.lock();
        let listening = state.listening.as_mut()?;
        let (shielded_listener, duty) = (listening.listener.clone()?, listening.duty.clone());
        let (listener, backlog, is_only_one) =
            (shielded_listener.0.as_ref()?, listening.backlog, listening.is_only_one);
        if listener.inherited() {
            // The port is free if the parent has gone, as when a server puts itself in the background.
            listening.listener = None;
            drop(state);
            duty.served_by_child.words()[0].store(1, Release);
            return if self.listen_direct(fd, backlog, is_only_one) { self.serve(fd, body) } else { None };
        }
        drop(state);
        duty.is_served_here.store(true, Release);
        Some(shielded(|| body(listener, &duty, is_only_one)))
    }

    pub(crate) fn examine_listener(&self, fd: Fd) -> Option<Outlook> {
        self.serve(fd, |listener, _, is_only_one| Outlook {
            edges: [listener.arrivals(), 0],
            events: if listener.pending() != 0 { INPUT } else { 0 },
            kernel: if is_only_one { Kernel::Replaced } else { Kernel::Unknown },
            on_rdma: true,
            ..Outlook::KERNEL_ONLY
        })
    }

    /// Takes the next connection from either side. `original` is the kernel's accept on the
    /// descriptor that it is given.
    pub(crate) fn accept_either(&self, fd: Fd, original: &mut dyn FnMut(Fd) -> Result<usize>) -> Result<Accepted> {
        let blocks = !self.state.lock().nonblocking;
        let mut attempt = |_: &mut bool| {
            let fd = self.state.lock().live(fd);
            let mut accept_from_kernel = || runtime::sleep((), |()| original(fd)).map(Accepted::Kernel);
            let Some((has_direct, is_only_one)) =
                self.serve(fd, |listener, _, is_only_one| (listener.pending() != 0, is_only_one))
            else {
                return accept_from_kernel();
            };
            let is_ready = || kernel::events_now(fd, INPUT) != 0;
            if !is_only_one && !blocks && !has_direct {
                return accept_from_kernel();
            }
            if !is_only_one
                && is_ready()
                && let Some(result) =
                    self.accept_in_turn(&mut || if is_ready() { original(fd) } else { Err(Errno::AGAIN) })
            {
                return result.map(Accepted::Kernel);
            }
            self.serve(fd, |listener, _, _| listener.accept()).flatten().map(Accepted::Direct).ok_or(Errno::AGAIN)
        };
        match attempt(&mut false) {
            Err(Errno::AGAIN) if blocks && self.notifier.get().is_some() => wait_for(self, fd, INPUT, attempt),
            result => result,
        }
    }

    /// The kernel has no non-blocking accept for a blocking socket. One thread at a time may try,
    /// or the loser would block there and miss the RDMA side.
    fn accept_in_turn(&self, accept: Original) -> Option<Result<usize>> {
        let duty = self.state.lock().listening.as_ref()?.duty.clone();
        runtime::critical::guarded(duty, |duty| {
            if duty.is_accepting.swap(true, Acquire) {
                rustix::thread::sched_yield();
                return None;
            }
            Some(runtime::sleep(Turn(&duty.is_accepting), |_| accept())).filter(|result| *result != Err(Errno::AGAIN))
        })
    }
}
