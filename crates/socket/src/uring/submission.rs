//! What the requests of one submission mean for sockets and epoll sets.

use super::epoll_requests;
use super::queue::{Sqe, SqeHeader, SubmissionQueue};
use super::set_up::give_up;
use crate::common::urings::{self, Uring};
use crate::descriptors::{closing, handing_over, prepare_hand_over};
use crate::kinds::Kind;
use crate::mux::concerns_us;
use crate::mux::epoll::{self, SETS};
use crate::socket::with;
use linux_raw_sys::io_uring::io_uring_op::*;
use linux_raw_sys::io_uring::io_uring_sqe_flags_bit::*;
use linux_raw_sys::io_uring::{IORING_SETUP_IOPOLL, IORING_SETUP_R_DISABLED, SPLICE_F_FD_IN_FIXED, io_uring_op};
use runtime::{critical, thread};
use shared::reason::Reason;
use smallvec::SmallVec;
use sys::Fd;

const FIXED_FILE: u8 = 1 << IOSQE_FIXED_FILE_BIT as u8;
const LINKS: u8 = 1 << IOSQE_IO_LINK_BIT as u8 | 1 << IOSQE_IO_HARDLINK_BIT as u8;
const DRAIN: u8 = 1 << IOSQE_IO_DRAIN_BIT as u8;
/// The flags that change neither what a request does nor which requests it must follow.
const HARMLESS_FLAGS: u8 = 1 << IOSQE_ASYNC_BIT as u8 | 1 << IOSQE_CQE_SKIP_SUCCESS_BIT as u8;

/// The operations whose `fd` is no descriptor, or one that they leave alone. Any other counts as using it.
const WITHOUT_DESCRIPTOR: [io_uring_op; 17] = [
    IORING_OP_NOP,
    IORING_OP_POLL_REMOVE,
    IORING_OP_TIMEOUT,
    IORING_OP_TIMEOUT_REMOVE,
    IORING_OP_ASYNC_CANCEL,
    IORING_OP_LINK_TIMEOUT,
    IORING_OP_FILES_UPDATE,
    IORING_OP_MADVISE,
    IORING_OP_EPOLL_CTL,
    IORING_OP_PROVIDE_BUFFERS,
    IORING_OP_REMOVE_BUFFERS,
    IORING_OP_SOCKET,
    IORING_OP_WAITID,
    IORING_OP_FUTEX_WAIT,
    IORING_OP_FUTEX_WAKE,
    IORING_OP_FUTEX_WAITV,
    IORING_OP_PIPE,
];

/// A request that we have served, and whose header we have replaced.
struct ServedRequest<'a> {
    position: u32,
    request: Sqe<'a>,
    original: SqeHeader,
    replacement: SqeHeader,
}

type ServedRequests<'a> = SmallVec<[ServedRequest<'a>; 8]>;

/// Wraps an `io_uring_enter` that submits up to `count` requests. `fd` is `None` if the call names a registered ring.
pub fn enter<R>(fd: Option<Fd>, count: u32, call: impl FnOnce() -> R) -> R {
    if count == 0 { call() } else { around_submission(fd, None, count, call) }
}

/// Wraps a call of liburing's that submits the whole queue.
pub fn submit<R>(fd: Fd, queue: SubmissionQueue, call: impl FnOnce() -> R) -> R {
    around_submission(Some(fd), Some(queue), u32::MAX, call)
}

fn around_submission<R>(fd: Option<Fd>, queue: Option<SubmissionQueue>, count: u32, call: impl FnOnce() -> R) -> R {
    thread::note_kernel_call();
    critical::section(|| {
        critical::guarded(fd.and_then(urings::get), |uring| {
            let Some((uring, queue)) = uring.as_deref().and_then(|it| Some((it, queue.or(SubmissionQueue::of(it))?)))
            else {
                return critical::interruptible(|| {
                    give_up();
                    call()
                });
            };
            critical::guarded(read_requests(uring, queue, count), |served| {
                let result = critical::interruptible(call);
                // The program may submit the same entry again. One that the kernel has not taken keeps our header.
                for it in served.iter().filter(|it| queue.head().wrapping_sub(it.position) as i32 > 0) {
                    it.request.replace_header(it.replacement, it.original);
                }
                result
            })
        })
    })
}

fn read_requests<'a>(uring: &Uring, queue: SubmissionQueue<'a>, count: u32) -> ServedRequests<'a> {
    let (mut decoys, mut served) = (uring.lock(), ServedRequests::new());
    let requests = uring.claim(queue.head(), queue.tail(), count).filter_map(|it| Some((it, queue.request_at(it)?)));
    // First for all of them, so that the waits for their peers overlap.
    for fd in requests.clone().flat_map(|(_, request)| used_descriptors(request)).filter(|&fd| is_news(fd)) {
        prepare_hand_over(fd, Reason::IoUring);
    }
    // Such a ring may refuse the request, or the one that we would put in its place.
    let may_serve = uring.flags & (IORING_SETUP_IOPOLL | IORING_SETUP_R_DISABLED) == 0;
    let mut is_ordered = false;
    for (position, request) in requests {
        let (header, target) = (request.header(), epoll_requests::target(request));
        used_descriptors(request).for_each(leave_to_ring);
        if header.opcode == IORING_OP_CLOSE as u8 && header.flags & FIXED_FILE == 0 {
            closing(header.fd);
        } else if header.opcode == IORING_OP_EPOLL_CTL as u8 && concerns_us(target) {
            let is_plain = header.flags & !HARMLESS_FLAGS == 0 && header.priority == 0 && request.has_no_extras();
            match (may_serve && is_plain && !is_ordered).then(|| epoll_requests::serve(request, &mut decoys)).flatten()
            {
                Some(replacement) => {
                    request.replace_header(header, replacement);
                    served.push(ServedRequest { position, request, original: header, replacement });
                }
                None => leave_to_ring(target),
            }
        }
        is_ordered = header.flags & (LINKS | DRAIN) != 0;
    }
    served
}

/// The descriptors on which the kernel will work for this request.
fn used_descriptors(request: Sqe) -> impl Iterator<Item = Fd> {
    let SqeHeader { opcode, flags, fd, .. } = request.header();
    let is = |operation: io_uring_op| opcode == operation as u8;
    let main = (flags & FIXED_FILE == 0 && !WITHOUT_DESCRIPTOR.into_iter().any(is)).then_some(fd);
    let has_source = (is(IORING_OP_SPLICE) || is(IORING_OP_TEE)) && request.splice_flags() & SPLICE_F_FD_IN_FIXED == 0;
    let files = is(IORING_OP_FILES_UPDATE).then(|| request.files()).into_iter().flatten();
    let passed = (is(IORING_OP_SENDMSG) || is(IORING_OP_SENDMSG_ZC)).then(|| request.passed()).into_iter().flatten();
    main.into_iter().chain(has_source.then(|| request.splice_fd_in())).chain(files).chain(passed)
}

/// Whether `fd` is ours, and is not just a socket that the kernel has to itself already.
fn is_news(fd: Fd) -> bool {
    with(fd, |socket| !socket.call(fd, Kind::is_kernels_alone)).unwrap_or_else(|| epoll::is_set(fd))
}

fn leave_to_ring(fd: Fd) {
    if is_news(fd) {
        handing_over(fd, Reason::IoUring);
        // The ring may change the socket's registrations, so the kernel must have those that we have postponed.
        if with(fd, |socket| socket.may_have_own_events()) == Some(true) {
            epoll::sync(&SETS.objects());
        }
    }
}

/// Comes before these descriptors enter a ring's table of files, through which requests reach them unnamed.
pub fn registering(files: impl Iterator<Item = Fd> + Clone) {
    files.clone().filter(|&fd| is_news(fd)).for_each(|fd| prepare_hand_over(fd, Reason::IoUring));
    critical::section(|| files.for_each(leave_to_ring));
}
