//! An ordinary TCP program that talks to itself, and asks the preloaded library which path carried the bytes.

use crate::output::{self, Context, Outcome};
use shared::reason::Reason;
use std::ffi::{CStr, c_int, c_void};
use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

const MESSAGE: usize = 4096;
const ENOUGH: u64 = 256 * 1024;
const PATIENCE: Duration = Duration::from_secs(15);
/// An `alarm` ends the probe after this long, in case it blocks in a call and never gets to check `PATIENCE`.
const HANG_LIMIT_SECONDS: u32 = 60;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_parser = ["shm", "rdma"])]
    path: String,
    /// An address of this host
    address: IpAddr,
    /// Meet in the rendezvous folder, as containers do
    #[arg(long)]
    apart: bool,
}

/// The start of `struct rsrs_socket_info`.
#[derive(Default)]
#[repr(C)]
pub struct SocketInfo {
    _path: u32,
    reason: [u8; 28],
    _tcp: [u64; 2],
    shm: [u64; 2],
    pub rdma: [u64; 2],
}

impl SocketInfo {
    pub fn reason(&self) -> String {
        CStr::from_bytes_until_nul(&self.reason).unwrap_or_default().to_string_lossy().into_owned()
    }
}

#[allow(unsafe_code)]
pub fn socket_info(stream: &TcpStream) -> Result<SocketInfo, String> {
    type Function = unsafe extern "C" fn(c_int, *mut SocketInfo, usize) -> c_int;
    let mut info = SocketInfo::default();
    // SAFETY: the symbol is null or the header's function, which fills at most the size given.
    let result = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"rsrs_socket_info".as_ptr());
        let function = std::mem::transmute::<*mut c_void, Option<Function>>(symbol);
        function.ok_or("the loader did not load the library")?(stream.as_raw_fd(), &mut info, size_of::<SocketInfo>())
    };
    if result == 0 { Ok(info) } else { Err("the library does not follow the probe's socket".into()) }
}

fn connect_pair(address: IpAddr) -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((address, 0))?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    loop {
        let (server, caller) = listener.accept()?;
        if caller == client.local_addr()? {
            return Ok([client, server]);
        }
    }
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, round: usize) -> Result<(), String> {
    let (sent, mut received) = (std::array::from_fn::<_, MESSAGE, _>(|at| (at * 7 + round) as u8), [0; MESSAGE]);
    from.write_all(&sent).and_then(|()| to.read_exact(&mut received)).context("the transfer failed")?;
    if sent == received { Ok(()) } else { Err("the bytes that arrived are not those that were sent".into()) }
}

pub fn run(Options { path, address, apart }: &Options) -> Outcome {
    #[allow(unsafe_code)]
    // SAFETY: has no preconditions.
    let _ = unsafe { libc::alarm(HANG_LIMIT_SECONDS) };
    let [client, server] = connect_pair(*address).context(format!("cannot connect to {address}"))?;
    // The kernel does not find a socket that is bound to a device by its addresses alone, as if it were in another namespace.
    for end in [&client, &server].into_iter().filter(|_| *apart) {
        sys::tcp::set_option(sys::Fd(end.as_raw_fd()), libc::SOL_SOCKET, libc::SO_BINDTODEVICE, b"lo")
            .context("cannot bind a socket to the loopback device")?;
    }
    let (start, mut round) = (Instant::now(), 0);
    loop {
        pass(&client, &server, round).and_then(|()| pass(&server, &client, round + 1))?;
        round += 2;
        let info = socket_info(&client)?;
        let [sent, received] = if path == "shm" { info.shm } else { info.rdma };
        if sent.min(received) >= ENOUGH {
            return output::print(&format!("{} KiB carried and verified\n", (sent + received) / 1024)).map(|()| 0);
        }
        let code = info.reason();
        let reason = Reason::ALL.iter().find(|reason| reason.code() == code);
        let may_pass = matches!(reason, None | Some(Reason::NotBusy | Reason::NoPeerLibrary | Reason::PeerOnTcp));
        if start.elapsed() > if may_pass { PATIENCE } else { PATIENCE / 10 } {
            return Err(format!("it stayed on TCP ({code}). {}", reason.map_or("", |reason| reason.words())));
        }
    }
}
