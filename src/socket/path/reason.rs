//! Why a connection is on kernel TCP.

macro_rules! reasons {
    ($($(#[$description:meta])* $name:ident = $code:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Reason {
            $($(#[$description])* $name,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Scripts rely on these. Add new ones, and never change one.
            pub fn code(self) -> &'static str {
                match self {
                    $(Self::$name => $code,)*
                }
            }
        }
    };
}

reasons! {
    NotBusy = "not-busy",
    /// `RSRS_TRANSPORTS` allows no path that could serve.
    Disabled = "disabled",
    /// The peer is on another host, in another network namespace, or behind NAT.
    PeerNotLocal = "peer-not-local",
    NoPeerLibrary = "no-peer-library",
    PeerOnTcp = "peer-on-tcp",
    UntrustedPeer = "untrusted-peer",
    NoResources = "no-resources",
    SharedAfterFork = "shared-after-fork",
    /// The kernel's byte counts differ from ours.
    UnseenIo = "unseen-io",
    Stdio = "stdio",
    Exec = "exec",
    /// Sent to another process, or given a number that we cannot follow.
    HandedOver = "handed-over",
    UrgentData = "urgent-data",
    SocketOption = "socket-option",
    IoUring = "io-uring",
    Seccomp = "seccomp",
    /// Shut down, reset or disconnected.
    Closing = "closing",
    CorruptRing = "corrupt-ring",
    /// No rule of `preload_config` names the socket.
    PreloadConfig = "preload-config",
    /// In fork mode, and not switched to an rsocket.
    UpstreamFork = "upstream-fork",
    /// A datagram rsocket that has used only its UDP socket so far.
    Udp = "udp",
    /// `sendfile` was given a file that only the kernel can read.
    SpecialFile = "special-file",
}
