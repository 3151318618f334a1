//! How sockets and other threads reach a set and its sleepers.

use crate::readiness::Admission;
use runtime::gate;
use runtime::lock::Lock;
use runtime::log::warn;
use runtime::private::PrivateFd;
use rustix::event::{EventfdFlags, eventfd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use sys::{Fd, Result, kernel};

/// The top half of the data in our own registrations. It is neither an address nor a small number.
const TOKEN_MARK: u64 = 0xa5c3_7273 << 32;

pub fn token(fd: i32) -> u64 {
    TOKEN_MARK | u64::from(fd as u32)
}

pub fn is_token(data: u64) -> bool {
    data >> 32 == TOKEN_MARK >> 32
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sleep {
    /// In the kernel's `epoll_wait`, which costs nothing extra.
    Plain,
    /// In a poll on the set and the gate.
    Gated,
}

pub struct Mail {
    fd: Fd,
    /// Entries to look at, and for each entry whether it is among them.
    stirred: Vec<u32>,
    is_stirred: Vec<bool>,
    sleepers: [u32; 2],
    is_waited_on: bool,
    /// An eventfd in the kernel's set. It wakes plain sleepers and whoever polls the set.
    beacon: Option<PrivateFd>,
}

pub struct Inbox {
    pub mail: Lock<Mail>,
    has_mail: AtomicBool,
    /// Mirrors the counts. It turns true only under the lock of the set's entries.
    has_sleepers: AtomicBool,
    /// The set is watched where we cannot close lanes first, so they stay closed.
    is_exposed: AtomicBool,
    has_nested: AtomicBool,
}

impl Mail {
    fn has_sleepers(&self) -> bool {
        self.sleepers != [0; 2]
    }

    fn light_beacon(&mut self) -> Result<()> {
        if self.beacon.is_none() {
            let beacon = PrivateFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?;
            kernel::epoll_control(
                self.fd,
                libc::EPOLL_CTL_ADD,
                Fd(beacon.raw()),
                (libc::EPOLLIN | libc::EPOLLET) as u32,
                token(-1),
            )?;
            self.beacon = Some(beacon);
        }
        self.beacon.iter().try_for_each(|beacon| rustix::io::write(beacon, &1u64.to_ne_bytes()).map(drop))
    }
}

impl Inbox {
    pub fn new(fd: Fd) -> Self {
        let mail = Mail {
            fd,
            stirred: Vec::new(),
            is_stirred: Vec::new(),
            sleepers: [0; 2],
            is_waited_on: false,
            beacon: None,
        };
        Self {
            mail: Lock::new(mail),
            has_mail: false.into(),
            has_sleepers: false.into(),
            is_exposed: false.into(),
            has_nested: false.into(),
        }
    }

    fn post(&self, mail: &mut Mail, entry: u32) {
        if mail.is_stirred.len() <= entry as usize {
            mail.is_stirred.resize(entry as usize + 1, false);
        }
        if !std::mem::replace(&mut mail.is_stirred[entry as usize], true) {
            mail.stirred.push(entry);
            self.has_mail.store(true, Release);
        }
    }

    pub fn admit(&self, entry: u32) -> Option<Admission> {
        let mut mail = self.mail.lock();
        (!mail.has_sleepers() && !self.is_exposed()).then(|| {
            self.post(&mut mail, entry);
            Admission { is_waited_on: mail.is_waited_on }
        })
    }

    pub fn stir(&self, entry: u32) {
        let mut mail = self.mail.lock();
        self.post(&mut mail, entry);
        if let Err(error) = self.wake_locked(&mut mail) {
            warn!("epoll set {}: cannot wake its sleepers: {error}", mail.fd.0);
        }
    }

    /// Sends sleepers back to look at the active entries. Fails if there is no descriptor for that.
    pub fn wake(&self) -> Result<()> {
        self.wake_locked(&mut self.mail.lock())
    }

    fn wake_locked(&self, mail: &mut Mail) -> Result<()> {
        if mail.sleepers[Sleep::Gated as usize] != 0 {
            gate::raise();
        }
        if mail.sleepers[Sleep::Plain as usize] != 0 || self.is_exposed() { mail.light_beacon() } else { Ok(()) }
    }

    pub fn put_out_beacon(&self) {
        if let Some(beacon) = &self.mail.lock().beacon {
            let _ = rustix::io::read(beacon, &mut [0; 8]);
        }
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Acquire)
    }

    /// Shows `visit` each stirred entry. It must not call a socket.
    pub fn collect(&self, mut visit: impl FnMut(u32)) {
        let mail = &mut *self.mail.lock();
        self.has_mail.store(false, Relaxed);
        for entry in mail.stirred.drain(..) {
            mail.is_stirred[entry as usize] = false;
            visit(entry);
        }
    }

    /// From here on no lane opens, and every stir wakes. The caller then collects, and closes lanes.
    pub fn begin_sleep(&self, sleep: Sleep) {
        let mut mail = self.mail.lock();
        mail.sleepers[sleep as usize] += 1;
        mail.is_waited_on = true;
        self.has_sleepers.store(true, Release);
    }

    pub fn end_sleep(&self, sleep: Sleep) {
        let mail = &mut *self.mail.lock();
        mail.sleepers[sleep as usize] = mail.sleepers[sleep as usize].saturating_sub(1);
        self.has_sleepers.store(mail.has_sleepers(), Release);
    }

    #[inline(always)]
    pub fn has_sleepers(&self) -> bool {
        self.has_sleepers.load(Acquire)
    }

    /// Whether anybody is relying on the kernel's set right now.
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.is_exposed() || self.has_sleepers()
    }

    pub fn forget_sleepers(&self) {
        self.mail.lock().sleepers = [0; 2];
        self.has_sleepers.store(false, Release);
    }

    pub fn renumber(&self, fd: Fd) {
        self.mail.lock().fd = fd;
    }

    pub fn expose(&self) {
        let _mail = self.mail.lock();
        self.is_exposed.store(true, Relaxed);
    }

    #[inline]
    pub fn is_exposed(&self) -> bool {
        self.is_exposed.load(Relaxed)
    }

    pub fn note_nested(&self) {
        self.has_nested.store(true, Relaxed);
    }

    #[inline]
    pub fn has_nested(&self) -> bool {
        self.has_nested.load(Relaxed)
    }
}
