//! A loopback socket that takes the place of a real one, whose unread bytes the kernel does not have.

use crate::common::Context;
use runtime::signal;
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::fs;
use rustix::net::{self, AddressFamily, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};
use smallvec::SmallVec;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use sys::{Errno, Fd, Result, kernel, tcp};

/// All that is unread of a stream that has ended.
pub struct Remainder {
    pub bytes: Vec<u8>,
    /// More may have been sent, so an error must follow in place of the end of file.
    pub is_cut: bool,
}

impl Remainder {
    pub fn zeroed(len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| Errno::NOMEM)?;
        bytes.resize(len, 0);
        Ok(bytes)
    }
}

/// Replaces the socket by one that holds its `rest`. No process stands behind that, so the stream must have ended.
pub fn fill(cx: &mut Context, rest: impl FnOnce(&mut Context) -> Result<Remainder>) -> Result<()> {
    if tcp::is_receiving(cx.fd()) {
        return Err(Errno::ISCONN);
    }
    let (user, feeder) = connect(cx.fd())?;
    // Both our own shutdown and a reset close a connection that has the peer's FIN, and only a reset leaves an error.
    let has_failed = cx.kernel.has_deferred_error() || kernel::events_now(cx.fd(), 0) & libc::POLLERR as u32 != 0;
    let Remainder { bytes, is_cut } = rest(cx)?;
    // A low-water mark enlarges the receive buffer without privileges, so that all the bytes arrive at once.
    for mark in [bytes.len() as libc::c_int, 1] {
        tcp::set_option(Fd(user.as_raw_fd()), libc::SOL_SOCKET, libc::SO_RCVLOWAT, &mark.to_ne_bytes())?;
    }
    let send = |from: usize| net::send(&feeder, &bytes[from..], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).unwrap_or(0);
    let mut done = tcp::without_unsent_limit(Fd(feeder.as_raw_fd()), || send(0));
    if done < bytes.len() {
        tcp::enlarge_send_buffer(&feeder);
        done += tcp::without_unsent_limit(Fd(feeder.as_raw_fd()), || send(done));
    }
    if has_failed || is_cut || done < bytes.len() {
        tcp::reset_on_close(&feeder);
    }
    // The kernel delivers what a closed socket has queued.
    drop(feeder);
    put_in_place(cx, &user)
}

/// A socket for the user of `real`, with its flags and common options, and the far end of that socket's connection.
fn connect(real: Fd) -> Result<(OwnedFd, OwnedFd)> {
    let (user, feeder) = signal::with_all_blocked(|| local_pair(tcp::local_address(real)?))?;
    tcp::copy_options(real, &user);
    fs::fcntl_setfl(&user, fs::fcntl_getfl(real)?)?;
    if tcp::has_sent_fin(real) {
        net::shutdown(&user, Shutdown::Write)?;
    }
    sockopt::set_tcp_nodelay(&feeder, true)?;
    Ok((user, feeder))
}

/// Puts `replacement` at every number of the real socket.
fn put_in_place(cx: &mut Context, replacement: &OwnedFd) -> Result<()> {
    let (fd, identity) = (cx.fd(), kernel::identity(cx.fd())?);
    // `getpeername` must go on giving the real connection's addresses.
    cx.addresses();
    cx.kernel.note_stand_in();
    // A vfork child's numbers are not in our table, so the files themselves are compared.
    let candidates: SmallVec<[Fd; 8]> =
        cx.descriptors.numbers().iter().copied().chain([fd, Fd(0), Fd(1), Fd(2)]).collect();
    for number in candidates.into_iter().filter(|&number| kernel::identity(number) == Ok(identity)) {
        kernel::duplicate_onto(Fd(replacement.as_raw_fd()), number, !kernel::is_inheritable(number))?;
    }
    Ok(())
}

/// Connects two sockets at the connection's own local address. Returns the one that has connected first.
fn local_pair(mut address: SocketAddr) -> Result<(OwnedFd, OwnedFd)> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let open = || net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let (listener, user) = (open()?, open()?);
    address.set_port(0);
    // The address may have been removed, or belong to another namespace than this thread's.
    let loopback = if address.is_ipv4() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() };
    net::bind(&listener, &address).or_else(|_| net::bind(&listener, &SocketAddr::new(loopback, 0)))?;
    net::listen(&listener, 8)?;
    net::connect(&user, &net::getsockname(&listener)?)?;
    let expected = net::getsockname(&user)?;
    loop {
        // Another local process could have connected to the port before we did.
        let (near, caller) = net::acceptfrom_with(&listener, SocketFlags::CLOEXEC)?;
        if caller.as_ref() == Some(&expected) {
            return Ok((user, near));
        }
    }
}
