//! The socket files in the rendezvous folder. Anybody who can write there may replace or remove one at any time.
//!
//! So a name is never followed as a link, and is looked up only once: later calls go through its descriptor in `/proc`.

use super::exchange::{Place, SequenceNumbers};
use crate::channel::{Channel, UnixListener, credentials, unix_socket};
use crate::layout::VERSION;
use crate::meeting::Failure;
use runtime::log::debug;
use runtime::private::PrivateFd;
use runtime::process_mark::ProcessMark;
use runtime::settings::settings;
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RawDir};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use sys::seccomp::{self, Extra};
use sys::{Errno, Result, clock};

const PREFIX: &str = "rsrs";
const SECONDS_BETWEEN_SWEEPS: u64 = 10;
/// A stranger can fill the folder, and a sweep runs inside a call of the program's.
const MOST_SWEPT: usize = 256;

pub fn name(numbers: SequenceNumbers) -> String {
    format!("{PREFIX}{VERSION}-{:06x}", numbers.public_part())
}

/// Whether this is a name of any release's.
fn is_ours(name: &str) -> bool {
    let parts = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('-'));
    parts.is_some_and(|(version, part)| version.parse::<u8>().is_ok() && u32::from_str_radix(part, 16).is_ok())
}

fn path_of(file: &OwnedFd) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}

/// A name, opened with `O_PATH`.
struct SocketFile(OwnedFd, Place);

impl SocketFile {
    fn connect(&self, socket: impl rustix::fd::AsFd) -> Result<()> {
        net::connect(socket, &SocketAddrUnix::new(path_of(&self.0))?)
    }

    /// Whether its socket has been closed. A live one refuses another type of socket with `EPROTOTYPE`, and notices nothing.
    fn is_dead(&self) -> bool {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        socket.is_ok_and(|socket| self.connect(socket) == Err(Errno::CONNREFUSED))
    }
}

pub struct Folder {
    path: &'static str,
    file: OwnedFd,
}

fn unusable(error: Errno) -> Failure {
    debug!("cannot use the rendezvous folder: {error}");
    Failure::UnusableFolder
}

impl Folder {
    fn path() -> Option<&'static str> {
        settings().rendezvous_dir.as_deref().filter(|_| seccomp::allows(Extra::FolderFiles))
    }

    /// Whether there is one, usable or not.
    pub fn exists() -> bool {
        Self::path().is_some_and(|path| !matches!(fs::statat(CWD, path, AtFlags::empty()), Err(Errno::NOENT)))
    }

    pub(super) fn open() -> std::result::Result<Self, Failure> {
        let (path, flags) =
            (Self::path().ok_or(Failure::NotLocal)?, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
        Ok(Self { path, file: fs::openat(CWD, path, flags, Mode::empty()).map_err(unusable)? })
    }

    fn find(&self, name: &str) -> Result<SocketFile> {
        let file = fs::openat(&self.file, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        let status = fs::fstat(&file)?;
        let is_socket = FileType::from_raw_mode(status.st_mode) == FileType::Socket;
        if is_socket { Ok(SocketFile(file, (status.st_dev, status.st_ino))) } else { Err(Errno::NOTSOCK) }
    }

    fn remove(&self, name: &str) -> Result<()> {
        fs::unlinkat(&self.file, name, AtFlags::empty())
    }

    /// Now and then removes what killed processes have left.
    pub(super) fn sweep(&self) {
        static DUE: AtomicU64 = AtomicU64::new(0);
        let now = clock::monotonic().as_secs();
        if DUE.fetch_update(Relaxed, Relaxed, |due| (now >= due).then_some(now + SECONDS_BETWEEN_SWEEPS)).is_err() {
            return;
        }
        let Ok(listing) = fs::openat(&self.file, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) else { return };
        let mut buffer = vec![MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(listing, &mut buffer);
        for _ in 0..MOST_SWEPT {
            let Some(Ok(entry)) = entries.next() else { return };
            let Some(name) = entry.file_name().to_str().ok().filter(|name| is_ours(name)) else { continue };
            if self.find(name).is_ok_and(|file| file.is_dead()) {
                let _ = self.remove(name);
            }
        }
    }

    /// `None` if nobody has the name.
    pub(super) fn dial(&self, name: &str) -> std::result::Result<Option<(Channel, Place)>, Failure> {
        let file = match self.find(name) {
            Err(Errno::NOENT) => return Ok(None),
            Err(Errno::NOTSOCK) => return Err(Failure::Untrusted),
            file => file.map_err(unusable)?,
        };
        let socket = unix_socket()?;
        match file.connect(&socket) {
            Ok(()) => Ok(Some((Channel::new(socket), file.1))),
            Err(Errno::CONNREFUSED) if file.is_dead() => match self.remove(name) {
                Ok(()) | Err(Errno::NOENT) => Ok(None),
                Err(error) => Err(unusable(error)),
            },
            // Its owner has yet to listen, or to open it to other users.
            Err(Errno::CONNREFUSED | Errno::ACCESS) => Err(Failure::Contended),
            Err(Errno::AGAIN | Errno::PROTOTYPE) => Err(Failure::Untrusted),
            Err(error) => Err(unusable(error)),
        }
    }

    pub(super) fn listen(&self, name: &str) -> std::result::Result<NamedListener, Failure> {
        let (socket, caller, owner) = (unix_socket()?, unix_socket()?, ProcessMark::current()?);
        net::bind(&socket, &SocketAddrUnix::new(format!("{}/{name}", path_of(&self.file)))?)
            .map_err(|error| if error == Errno::ADDRINUSE { Failure::Contended } else { unusable(error) })?;
        let file = self.find(name).map_err(|_| Failure::Contended)?;
        let path = format!("{}/{name}", self.path);
        let _file = PrivateFd::new(file.0.try_clone().map_err(|_| Errno::MFILE)?)?;
        let listener = NamedListener { socket: UnixListener::new(socket)?, path, place: file.1, owner, _file };
        // Only a call shows that the file which we have found is the one that we have made.
        file.connect(&caller).map_err(|_| Failure::Contended)?;
        if credentials(Channel::new(caller))?.pid != rustix::process::getpid().as_raw_nonzero().get() {
            return Err(Failure::Untrusted);
        }
        // The folder's permissions decide who may call, and not our umask.
        fs::chmodat(CWD, path_of(&file.0), Mode::from_raw_mode(0o666), AtFlags::empty()).map_err(unusable)?;
        Ok(listener)
    }
}

/// Its file goes with it.
pub struct NamedListener {
    pub socket: UnixListener,
    pub place: Place,
    path: String,
    owner: ProcessMark,
    /// Keeps the inode from being reused. A stranger whose socket got it could relay an exchange.
    _file: PrivateFd,
}

impl Drop for NamedListener {
    fn drop(&mut self) {
        let found = fs::statat(CWD, &self.path, AtFlags::SYMLINK_NOFOLLOW).map(|status| (status.st_dev, status.st_ino));
        if self.owner.is_current() && found == Ok(self.place) {
            let _ = fs::unlinkat(CWD, &self.path, AtFlags::empty());
        }
    }
}
