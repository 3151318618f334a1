//! Hides the end of the RDMA connections from the other threads of a process that exits.
//!
//! Linux ends those threads first, and closes the sockets afterwards. We have to end RDMA connections while the
//! threads still run. One that saw `EPIPE` or the end of its stream could change the exit status, so it is stopped
//! instead, a moment before the kernel would have ended it.

use runtime::thread;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use sys::kernel;

/// The identity of the thread that is ending the process, or zero.
static EXITING_THREAD: AtomicUsize = AtomicUsize::new(0);

static HAVE_CONNECTIONS_ENDED: AtomicBool = AtomicBool::new(false);

/// How long a thread stays stopped after the connections have ended. The rest of `exit` takes a moment, unless it needs
/// the stopped thread: since glibc 2.38 its last flush waits for the lock of every stdio stream.
const LAST_PAUSE: Duration = Duration::from_secs(2);

/// Called by the thread that exits, before it ends the first connection.
pub fn begin() {
    EXITING_THREAD.store(thread::identity(), Release);
}

/// Called by the thread that exits, after it has ended the last connection.
pub fn finish() {
    HAVE_CONNECTIONS_ENDED.store(true, Release);
}

/// A child that another thread has forked during the exit lives on.
pub fn reset_in_child() {
    EXITING_THREAD.store(0, Release);
    HAVE_CONNECTIONS_ENDED.store(false, Release);
}

/// Stops the caller if another thread has begun to end the connections. Call it with no lock held, before a result or a
/// SIGPIPE can reach the program.
#[inline(always)]
pub fn stop_if_exiting() {
    if EXITING_THREAD.load(Acquire) != 0 {
        stop_unless_own_exit();
    }
}

#[cold]
fn stop_unless_own_exit() {
    while ![0, thread::identity()].contains(&EXITING_THREAD.load(Acquire)) {
        let is_last_pause = HAVE_CONNECTIONS_ENDED.load(Acquire);
        if runtime::sleep((), |()| kernel::poll(&mut [], Some(LAST_PAUSE), None)).is_ok() && is_last_pause {
            EXITING_THREAD.store(0, Release);
        }
    }
}
