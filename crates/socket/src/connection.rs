//! Making and ending connections.

use super::direct::{Accepted, Role};
use super::lifetime::{self, Heritage};
use super::path::exclusion;
use super::{Original, Socket, with};
use libc::c_int;
use runtime::critical::shielded;
use runtime::log::{self, Level};
use runtime::settings::settings;
use rustix::fd::IntoRawFd;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use shared::reason::Reason;
use shared::settings::Connect;
use std::net::{IpAddr, Shutdown, SocketAddr};
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, Result};

pub enum Destination {
    Address(SocketAddr),
    /// `AF_UNSPEC`, which dissolves a connection.
    Nowhere,
    /// For the kernel to judge.
    Other,
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

impl Socket {
    /// The options for a direct attempt, if one is to be made.
    fn direct_options(&self, fd: Fd) -> Option<rdma::Options> {
        let state = self.state.lock();
        let may_try = state.share.is_none() && state.pinned.is_none() && settings().transports.rdma;
        let options = state.rdma_first.as_deref().filter(|_| may_try)?;
        let own_class = || tcp::integer_option(fd, libc::IPPROTO_IP, libc::IP_TOS).ok().filter(|&class| class != 0);
        Some(rdma::Options {
            traffic_class: settings().rdma_tos.or_else(|| own_class().map(|class| class as u8)),
            ..*options
        })
    }

    fn expect_switch(&self, role: Role) {
        if settings().connect == Some(Connect::UpstreamFork) && self.state.lock().pinned == Some(Reason::UpstreamFork) {
            self.switch.expect(role);
        }
    }

    fn has_had_peer(&self) -> bool {
        let state = self.state.lock();
        state.addresses.is_some() || state.sent.bytes != 0 || state.received.bytes != 0
    }

    /// The kernel drops the connection and its unread bytes, and the socket may get another.
    fn forget_connection(&self, fd: Fd) {
        if !self.has_had_peer() {
            return;
        }
        let mut state = self.state.lock();
        state.pin(fd, Reason::Closing);
        state.promoted.iter().for_each(|promoted| promoted.forget_input(fd));
        let _ = state.take_from_ring(fd, &mut sys::buffer::Sink::discarding(usize::MAX), 0);
        (state.addresses, state.relayed, state.deferred_error) = (None, false, None);
    }

    fn note_connected(&self, fd: Fd) {
        let mut state = self.state.lock();
        if log::enabled(Level::Info) {
            state.addresses(fd);
        }
        if settings().promote_after == Some(0) && state.express.is_none() {
            state.count_call(self, fd, 0);
        }
    }
}

pub fn connect(socket: &Socket, fd: Fd, destination: Destination, original: Original) -> Result<usize> {
    if let Some(datagram) = socket.datagram() {
        return runtime::sleep((), |()| original()).inspect(|_| {
            datagram.if_started(rdma::Datagrams::follow_connect);
        });
    }
    if let Some(direct) = socket.direct(fd) {
        return match direct.is_connected() {
            true => direct.report_connected(),
            false if socket.state.lock().nonblocking => Err(Errno::ALREADY),
            false => await_direct(socket, fd),
        };
    }
    let mut was_connector = false;
    if let Destination::Address(address) = destination {
        let mut state = socket.state.lock();
        was_connector = std::mem::replace(&mut state.is_connector, true);
        if exclusion::allows_program().is_none() && tcp::is_unused(fd) {
            state.judge_destination(fd, address);
        }
    }
    match destination {
        Destination::Address(address) if socket.direct.get().is_none() && is_remote(address.ip()) => {
            let options = socket.direct_options(fd).filter(|_| can_connect(fd, address));
            if options.is_some_and(|options| socket.begin_direct(fd, address, &options)) {
                return if socket.state.lock().nonblocking { Err(Errno::INPROGRESS) } else { await_direct(socket, fd) };
            }
        }
        Destination::Nowhere => socket.forget_connection(fd),
        _ => {}
    }
    let has_ended = matches!(destination, Destination::Address(_)) && socket.has_had_peer() && tcp::is_unused(fd);
    let result = runtime::sleep((), |()| original());
    // A connect that finds its earlier attempt reset disconnects the socket too.
    if has_ended && result != Err(Errno::ISCONN) {
        socket.forget_connection(fd);
    }
    let result = result.inspect(|_| socket.note_connected(fd));
    if result == Err(Errno::ISCONN) {
        socket.state.lock().is_connector = was_connector;
    }
    if matches!(result, Ok(_) | Err(Errno::INPROGRESS | Errno::INTR)) && matches!(destination, Destination::Address(_))
    {
        socket.expect_switch(Role::Client);
    }
    result
}

fn is_remote(address: IpAddr) -> bool {
    !is_loopback(address) && !address.is_unspecified()
}

/// Whatever else the program has asked for, the kernel has the right error for it.
fn can_connect(fd: Fd, address: SocketAddr) -> bool {
    tcp::is_unused(fd) && tcp::local_address(fd).is_ok_and(|local| local.is_ipv4() == address.is_ipv4())
}

fn await_direct(socket: &Socket, fd: Fd) -> Result<usize> {
    match socket.connected_direct(fd, 0) {
        Ok(Some(direct)) => direct.report_connected().or(Ok(0)),
        // The TCP connect has begun, and a second call waits for its outcome.
        Ok(None) => {
            let (fd, destination) =
                (socket.state.lock().live(fd), socket.direct.get().ok_or(Errno::NOTCONN)?.destination);
            match runtime::sleep((), |()| sys::kernel::connect(fd, destination)) {
                Ok(_) | Err(Errno::ISCONN) => Ok(0).inspect(|_| socket.note_connected(fd)),
                Err(Errno::ALREADY) => Err(Errno::INPROGRESS),
                failure => failure,
            }
        }
        Err(Errno::AGAIN) => Err(Errno::INPROGRESS),
        Err(error) => Err(error),
    }
}

/// Whether the kernel socket is only a placeholder, which would still let itself be bound.
pub fn is_direct(socket: &Socket, fd: Fd) -> bool {
    socket.direct(fd).is_some()
}

pub fn listen(socket: &Socket, fd: Fd, backlog: c_int, original: Original) -> Result<usize> {
    if socket.direct(fd).is_some() {
        return Err(Errno::INVAL);
    }
    if socket.native_address().is_some() {
        return socket.listen_native(fd, backlog as u32);
    }
    let is_new = socket.state.lock().listening.is_none();
    let options = socket.direct_options(fd).filter(|_| is_new);
    let address = options.as_ref().and_then(|_| tcp::local_address(fd).ok());
    let address =
        address.filter(|address| !is_loopback(address.ip()) && exclusion::allows_every_client(address.port()));
    if let Some(options) = options {
        socket.state.lock().rdma_first = Some(Box::new(options));
    }
    let takes_tcp_port =
        address.is_some_and(|address| address.port() != 0 && shielded(|| rdma::is_iwarp(address.ip())));
    if takes_tcp_port {
        // The device's own TCP socket must be able to bind beside ours.
        let _ = net::sockopt::set_socket_reuseaddr(fd, true);
        if socket.listen_direct(fd, backlog as u32, true) {
            return Ok(0);
        }
    }
    if socket.state.lock().listening.as_ref().is_some_and(|listening| listening.is_only_one) {
        return Ok(0);
    }
    original()?;
    socket.state.lock().is_listener = true;
    if address.is_some() && !takes_tcp_port {
        socket.listen_direct(fd, backlog as u32, false);
    }
    Ok(0)
}

/// Returns the new descriptor, and the peer's address if the kernel has not reported it.
pub fn accept(
    listener: &Socket,
    fd: Fd,
    flags: c_int,
    original: &mut dyn FnMut(Fd) -> Result<usize>,
) -> Result<(Fd, Option<SocketAddr>)> {
    let is_valid = flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == 0;
    let accepted = match listener.notifier.get() {
        Some(_) if is_valid => listener.accept_either(fd, original)?,
        _ => Accepted::Kernel(runtime::sleep((), |()| original(fd))?),
    };
    let (heritage, fd) = {
        let state = listener.state.lock();
        (Heritage::of(&state, flags), state.live(fd))
    };
    match accepted {
        Accepted::Kernel(number) => Ok((adopt_accepted(Fd(number as c_int), heritage), None)),
        Accepted::Direct(stream) => shielded(|| {
            let peer = stream.peer_address();
            let family = if tcp::local_address(fd)?.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let placeholder =
                net::socket_with(family, SocketType::STREAM, SocketFlags::from_bits_retain(flags as u32), None)?;
            tcp::copy_options(fd, &placeholder);
            let new = Fd(rustix::fd::AsRawFd::as_raw_fd(&placeholder));
            lifetime::track(new, heritage);
            let adopt = |socket: &Socket| {
                socket.adopt_stream(new, stream, peer)
                    && socket.direct(new).is_some_and(|direct| direct.report_connected().is_ok())
            };
            if with(new, |socket| adopt(socket)) != Some(true) {
                lifetime::closing(new);
                return Err(Errno::CONNABORTED);
            }
            Ok((Fd(placeholder.into_raw_fd()), Some(peer)))
        }),
    }
}

pub fn adopt_accepted(fd: Fd, heritage: Heritage) -> Fd {
    lifetime::track(fd, heritage);
    if exclusion::allows_program().is_none() {
        with(fd, |socket| socket.state.lock().judge_connection(fd));
    }
    if settings().connect == Some(Connect::UpstreamFork) {
        with(fd, |socket| socket.expect_switch(Role::Server));
    }
    if log::enabled(Level::Info) || settings().promote_after == Some(0) {
        with(fd, |socket| socket.note_connected(fd));
    }
    fd
}

pub fn shutdown(socket: &Socket, fd: Fd, how: c_int, original: Original) -> Result<usize> {
    let how = match how {
        libc::SHUT_RD => Shutdown::Read,
        libc::SHUT_WR => Shutdown::Write,
        libc::SHUT_RDWR => Shutdown::Both,
        _ => return original(),
    };
    if let Some(datagram) = socket.datagram().filter(|_| how != Shutdown::Write) {
        datagram.shut_down_reading(socket, fd);
    }
    if let Some(direct) = socket.direct(fd) {
        return direct.shutdown(how).map(|()| 0);
    }
    let mut state = socket.state.lock();
    state.tend(fd);
    let kernel_never_listened = state.listening.as_ref().is_some_and(|listening| listening.is_only_one);
    let closed_listener = state.listening.take_if(|_| how != Shutdown::Write);
    state.end_meeting(socket, fd);
    let keeps_link = state.promoted.as_ref().is_some_and(|promoted| promoted.shutdown(fd, how));
    if how != Shutdown::Write && !keeps_link {
        state.keep_receiving_on_tcp();
    }
    let is_listener = state.is_listener;
    match &mut state.express {
        Some(express) if express.lane.is_attached() => {
            if how != Shutdown::Read {
                express.lane.finish();
            }
        }
        _ if keeps_link => state.promotion.stop(),
        // Whoever takes the lane up later could not know of the shutdown.
        _ if is_listener || tcp::is_unused(fd) => {}
        _ => state.pin(fd, Reason::Closing),
    }
    // Only the kernel can end the reads of another holder.
    let may_defer = how != Shutdown::Write && state.share.is_none();
    let result = match state.engaged().is_some_and(|promoted| may_defer && promoted.defer_read_shutdown(fd)) {
        true if how == Shutdown::Both => net::shutdown(fd, net::Shutdown::Write).map(|()| 0),
        true => Ok(0),
        false if kernel_never_listened => Ok(0),
        false => original(),
    };
    drop(state);
    if closed_listener.is_some() {
        drop(closed_listener);
        socket.notifier.get().inspect(|notifier| rdma::Observer::changed(&***notifier));
    }
    result
}

/// The connection's addresses, if the kernel socket does not have them. The peer's is `None` while
/// a direct connect is under way.
pub fn addresses(socket: &Socket, fd: Fd) -> Option<(SocketAddr, Option<SocketAddr>)> {
    if let Some(direct) = socket.direct(fd) {
        return direct.addresses().map(|Addresses { local, peer }| (local, direct.is_connected().then_some(peer)));
    }
    if let Some(local) = socket.native_address() {
        return Some((local, None));
    }
    let state = socket.state.lock();
    state.addresses.as_ref().filter(|_| state.relayed).map(|addresses| (addresses.local, Some(addresses.peer)))
}
