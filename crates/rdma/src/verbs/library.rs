//! Loads the RDMA libraries, and keeps the descriptors of their devices out of the program's way.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_uint, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{MemfdFlags, fstat, memfd_create};
use rustix::io::Errno;

use super::created;
use super::declarations::{Functions, IBV_FORK_UNNEEDED, ibv_context};
use super::descriptor::Adopted;
use runtime::lock::{Guard, Lock};

/// Counts the loads of this process and its ancestors.
static LOADS: AtomicUsize = AtomicUsize::new(0);

static INNER_LOCKS: Lock<()> = Lock::new(());

/// The fork handlers hold this, and so does each call in which libibverbs takes a process-wide lock. Otherwise a child
/// could inherit that lock held, and it cannot load a fresh copy of libibverbs.
pub fn freeze() -> Guard<'static, ()> {
    INNER_LOCKS.lock()
}

pub struct Library {
    pub(super) call: Functions,
    /// The kernel gives a forked child its own copy of pinned pages, as Linux does from 5.12.
    pub(super) copies_on_fork: bool,
    /// How many protection domains are alive.
    pub(super) domains: AtomicUsize,
    devices: Lock<Devices>,
}

/// The open devices, with their adopted descriptors. librdmacm frees a removed device's context once no device list
/// contains it, so we keep the list for as long as we point into its contexts.
#[derive(Default)]
struct Devices {
    list: Option<NonNull<*mut ibv_context>>,
    adopted: Vec<(*mut ibv_context, [Option<Adopted>; 2])>,
}

// SAFETY: device contexts and lists of them belong to no thread.
unsafe impl Send for Devices {}

impl Devices {
    fn replace_with_eventfd(&self) {
        self.adopted.iter().flat_map(|(_, fields)| fields).flatten().for_each(Adopted::replace_with_eventfd);
    }
}

impl Library {
    /// Call it once in a process, and once more in each forked child. The error is a reason to log.
    pub fn load() -> Result<&'static Self, String> {
        let verbs = open(c"libibverbs.so.1")?;
        let installed = open(c"librdmacm.so.1")?;
        let cm = match LOADS.fetch_add(1, Ordering::Relaxed) {
            0 => installed,
            generation => open_copy(installed, generation)?,
        };
        let find = |name| {
            // SAFETY: both handles are open and `resolve` passes a NUL-terminated name.
            let found = [verbs, cm].map(|handle| unsafe { libc::dlsym(handle.as_ptr(), name) });
            if found[0].is_null() { found[1] } else { found[0] }
        };
        // SAFETY: `find` looks only in the RDMA libraries, which are never closed.
        let call = unsafe { Functions::resolve(find) }.map_err(|name| format!("the RDMA libraries lack {name}"))?;
        // SAFETY: null in old versions, or else the function of this name, which has no preconditions.
        let fork_status: Option<extern "C" fn() -> c_uint> =
            unsafe { std::mem::transmute(find(c"ibv_is_fork_initialized".as_ptr())) };
        let copies_on_fork = fork_status.is_some_and(|status| status() == IBV_FORK_UNNEEDED);
        // Without `ibv_fork_init`, a fork would make the providers' queues copy-on-write. We call it only where the
        // kernel needs it, because it hides the program's own registered pages from children, and fails on huge pages.
        if !copies_on_fork {
            // SAFETY: it has no preconditions. It fails only if the program has registered memory already.
            unsafe { (call.ibv_fork_init)() };
        }
        Ok(Box::leak(Box::new(Self { call, copies_on_fork, domains: AtomicUsize::new(0), devices: Lock::default() })))
    }

    /// Opens the devices that have appeared and lets go of those that were removed. Returns how many there are.
    pub fn refresh_devices(&self) -> Result<usize, Errno> {
        let mut devices = self.devices.lock();
        let mut count = 0;
        let list = {
            let _no_fork = freeze();
            // SAFETY: `count` is writable.
            created(unsafe { (self.call.rdma_get_devices)(&mut count) })?
        };
        // SAFETY: a list holds `count` contexts until it is freed.
        let open = unsafe { std::slice::from_raw_parts(list.as_ptr(), count as usize) };
        devices.adopted.retain(|(context, _)| open.contains(context));
        for &context in open {
            if !devices.adopted.iter().any(|(known, _)| *known == context) {
                // SAFETY: the context lives as long as a list names it, and the adoption ends before that.
                let fields = unsafe {
                    [&raw mut (*context).cmd_fd, &raw mut (*context).async_fd].map(|fd| Adopted::new(fd).ok())
                };
                devices.adopted.push((context, fields));
            }
        }
        if let Some(old) = devices.list.replace(list) {
            // SAFETY: it came from `rdma_get_devices` and is no longer stored.
            unsafe { (self.call.rdma_free_devices)(old.as_ptr()) };
        }
        Ok(open.len())
    }

    /// Closes the files of all devices. Call it when the last device has been removed, and we have no objects left on
    /// it.
    ///
    /// librdmacm never closes the last device, and the removal of a software device blocks until its files are closed.
    pub fn close_all_devices(&self) {
        self.devices.lock().replace_with_eventfd();
    }

    /// Like `close_all_devices`, when no removal event has arrived. It acts only if the devices' files are gone from
    /// `/dev`, because librdmacm also lists no devices when it is merely short of descriptors or memory.
    pub fn close_vanished_devices(&self) {
        let devices = self.devices.lock();
        let is_unlinked = |commands: &Adopted| fstat(commands).is_ok_and(|file| file.st_nlink == 0);
        let are_gone = devices.adopted.iter().all(|(_, [commands, _])| commands.as_ref().is_some_and(is_unlinked));
        // While a domain is alive, a datagram port still needs these files to destroy its queues. If it could not, the
        // queues' mappings would keep the device from being removed.
        if are_gone && self.domains.load(Ordering::Acquire) == 0 {
            devices.replace_with_eventfd();
        }
    }

    /// The kernel refuses commands on RDMA files once the caller's credentials have changed, in any way.
    pub fn was_opened_by_another_user(&self) -> bool {
        let devices = self.devices.lock();
        let commands = devices.adopted.first().and_then(|(_, [commands, _])| commands.as_ref());
        commands.is_some_and(|commands| rustix::io::write(commands, &[]) == Err(Errno::ACCESS))
    }

    /// Makes sure that the descriptors of `context` are adopted. librdmacm opens a new device by itself when an id is
    /// bound or resolved to it, and leaves them at low numbers.
    pub(super) fn adopt_device(&self, context: NonNull<ibv_context>) -> Result<(), Errno> {
        let is_known = self.devices.lock().adopted.iter().any(|(known, _)| *known == context.as_ptr());
        if is_known { Ok(()) } else { self.refresh_devices().map(drop) }
    }
}

fn open(name: &CStr) -> Result<NonNull<c_void>, String> {
    // SAFETY: the name is NUL-terminated, and the RDMA libraries' constructors may run at any time.
    NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) }).ok_or_else(|| {
        // SAFETY: after a failed `dlopen`, `dlerror` returns this thread's message.
        unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned()
    })
}

/// Loads a second instance of librdmacm.
///
/// After a fork the first one holds the parent's device contexts, which a child cannot use, and perhaps a
/// lock of a thread that is gone. It has no call that resets it, and `dlclose` need not unload it.
fn open_copy(installed: NonNull<c_void>, generation: usize) -> Result<NonNull<c_void>, String> {
    // SAFETY: the handle is open, all-zero is a valid `Dl_info`, and a successful `dladdr` sets the file name.
    let path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let symbol = libc::dlsym(installed.as_ptr(), c"rdma_create_id".as_ptr());
        if libc::dladdr(symbol, ptr::from_mut(&mut info)) == 0 {
            return Err("cannot find the file of librdmacm".into());
        }
        CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned()
    };
    let copy = || -> std::io::Result<(File, CString)> {
        let mut file = File::from(memfd_create(c"librdmacm.so.1", MemfdFlags::CLOEXEC)?);
        std::io::Write::write_all(&mut file, &std::fs::read(&path)?)?;
        // The loader knows libraries by name, so each generation spells the path differently.
        let name = CString::new(format!("/proc/self/fd/{}{}", "./".repeat(generation), file.as_raw_fd()))?;
        Ok((file, name))
    };
    let (_file, name) = copy().map_err(|error| format!("cannot copy {path} after a fork: {error}"))?;
    open(&name)
}
