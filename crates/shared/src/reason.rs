//! Why a connection is on kernel TCP.
//!
//! Each comment is what `rsrs stat` prints, and must equal its row in docs/troubleshooting.md.

macro_rules! reasons {
    ($($(#[doc = $words:literal])+ $name:ident = $code:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Reason {
            $($(#[doc = $words])+ $name,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Scripts rely on these. Add new ones, and never change one.
            pub fn code(self) -> &'static str {
                match self {
                    $(Self::$name => $code,)*
                }
            }

            /// The number that represents this reason in the statistics segment. It is the same in every release.
            pub const fn number(self) -> u16 {
                match self {
                    $(Self::$name => const { (fnv1a($code.as_bytes()) >> 16) as u16 },)*
                }
            }

            pub fn words(self) -> &'static str {
                match self {
                    $(Self::$name => concat!($($words),+).trim_ascii_start(),)*
                }
            }
        }
    };
}

const fn fnv1a(bytes: &[u8]) -> u32 {
    match bytes {
        [] => 0x811c_9dc5,
        [rest @ .., last] => (fnv1a(rest) ^ *last as u32).wrapping_mul(0x0100_0193),
    }
}

reasons! {
    /// It has not made enough calls yet.
    NotBusy = "not-busy",
    /// `RSRS_TRANSPORTS` allows no path that could serve.
    Disabled = "disabled",
    /// `RSRS_ONLY` or `RSRS_EXCEPT` leaves it out.
    Excluded = "excluded",
    /// The peer is on another host, has not accepted yet, or is in another network namespace and has not come to the rendezvous folder.
    PeerNotLocal = "peer-not-local",
    /// No library has answered at the peer: it has none, leaves this connection out, is not busy yet, or cannot reach us on RDMA.
    NoPeerLibrary = "no-peer-library",
    /// The peer has the library, but a reason of its own to use TCP.
    PeerOnTcp = "peer-on-tcp",
    /// A stranger holds or has called the rendezvous name or the RDMA port, or the peer offered an unsound segment.
    UntrustedPeer = "untrusted-peer",
    /// A system call of the set-up failed, descriptors or memory are short, or a limit is reached.
    NoResources = "no-resources",
    /// Another process holds the socket too.
    SharedAfterFork = "shared-after-fork",
    /// The kernel's byte counts differ from the library's, so some I/O bypasses libc.
    UnseenIo = "unseen-io",
    /// It is descriptor 0, 1 or 2, or was given to `fdopen` or `dprintf`.
    Stdio = "stdio",
    /// Another program has inherited it.
    Exec = "exec",
    /// It was sent to another process with `SCM_RIGHTS`.
    HandedOver = "handed-over",
    /// The program has sent `MSG_OOB`.
    UrgentData = "urgent-data",
    /// A socket option needs the kernel to see every byte.
    SocketOption = "socket-option",
    /// It goes through an io_uring, or the process has one whose requests the library cannot read.
    IoUring = "io-uring",
    /// The process has installed a seccomp filter.
    Seccomp = "seccomp",
    /// It was shut down or reset before it got onto a fast path, or its peer has died.
    Closing = "closing",
    /// The peer wrote nonsense into shared memory, and the connection was reset.
    CorruptRing = "corrupt-ring",
    /// No rule of `preload_config` names it.
    PreloadConfig = "preload-config",
    /// It is in fork mode, and has not become an rsocket.
    UpstreamFork = "upstream-fork",
    /// It is a datagram rsocket that has used only UDP so far.
    Udp = "udp",
    /// The library has seen neither its creation nor a call that it serves: the process inherited or received it.
    NotFollowed = "not-followed",
    /// The process publishes nothing: it has only inherited sockets, has `RSRS_STATS=off`, or was refused a segment.
    NoStatistics = "no-statistics",
    /// `sendfile` was given a file that only the kernel can read.
    SpecialFile = "special-file",
    /// `sendmsg` was given control data, which only the kernel can act on.
    ControlData = "control-data",
    /// A thread of the process has a descriptor table of its own, or another process shares the table.
    OwnDescriptors = "own-descriptors",
    /// A further link would not fit into half of `RLIMIT_MEMLOCK`.
    Memlock = "memlock",
    /// The program waits for input where the library cannot see it, and RDMA could not wake it.
    UnseenWait = "unseen-wait",
    /// No InfiniBand or RoCE device has the connection's address, or the peer's host does not answer on it.
    RdmaUnreachable = "rdma-unreachable",
    /// The kernel sends it through IPsec or a tunnel, which RDMA would bypass, or that cannot be ruled out.
    IpsecOrTunnel = "ipsec-or-tunnel",
    /// The process has inherited a seccomp filter that would kill it for a call of the library's.
    InheritedSeccomp = "inherited-seccomp",
    /// The program is built with a sanitizer.
    Sanitizer = "sanitizer",
    /// A library that is loaded after ours replaces `read`, `poll` or the like, and a fast path would bypass it.
    OtherHooks = "other-hooks",
    /// The program is set-uid or set-gid, or has file capabilities.
    Privileged = "privileged",
    /// The program has called `mlockall`, and a fast path would take from its `RLIMIT_MEMLOCK`.
    LockedMemory = "locked-memory",
    /// `rsrs off` has switched the process off.
    SwitchedOff = "switched-off",
    /// RDMA connects, but its full-sized packets do not arrive. The two ends, or a switch, probably differ in their MTU.
    RdmaMtu = "rdma-mtu",
    /// Its links to the peer keep failing, so it tries ever more rarely.
    RdmaUnstable = "rdma-unstable",
    /// The path needs a larger window than RDMA may have, and TCP has proved faster. It is tried again later.
    TcpFaster = "tcp-faster",
    /// The library must prove who the peer is, and could not read the frame of any send.
    NoProof = "no-proof",
    /// The rendezvous folder is full, read-only or closed to this user, or `/proc` is missing.
    FolderUnusable = "folder-unusable",
    /// Too many proofs have failed in the rendezvous folder, so the process leaves it alone for a while.
    TooManyGuesses = "too-many-guesses",
}
