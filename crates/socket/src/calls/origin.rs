//! What a new socket becomes, by the call that has made it and by the settings.

use super::accept::adopt_accepted;
use crate::common::marks::{self, Mark};
use crate::kinds::Inherited;
use crate::lifetime;
use crate::routes::exclusion;
use libc::c_int;
use rdma::Options;
use runtime::settings::settings;
use runtime::{reserve, upstream};
use shared::reason::Reason;
use shared::settings::Connect;
use shared::upstream::RuleKind;
use std::net::Ipv6Addr;
use sys::{AF_IB, Errno, Fd, Result, tcp};

pub use crate::common::marks::{FIRST_MARK, Passage};

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    /// `socket`, with the library preloaded.
    Libc,
    Rsocket,
}

impl Api {
    fn options(self) -> Options {
        Options::from(if self == Self::Libc { upstream::preload_defaults() } else { upstream::defaults() })
    }
}

/// A datagram rsocket cannot talk to a plain UDP socket. So `socket` makes one only if the user has both asked for
/// `rdma-first` and named the program's datagrams in `preload_config`.
pub fn wants_datagram(api: Api, domain: c_int) -> bool {
    api == Api::Rsocket
        || (settings().connect == Some(Connect::RdmaFirst)
            && exclusion::allows_program() == Some(true)
            && upstream::rules().allow(RuleKind::Datagram, || domain))
}

pub fn track_datagram(fd: Fd, api: Api, flags: c_int) -> Result<()> {
    // Unlike a stream, it cannot be left to the kernel when memory is short, because its packets have a header.
    reserve::refill()?;
    match lifetime::track_datagram(fd, flags, api.options()) {
        Some(socket) => socket.call(fd, |_, cx| cx.make_notifier().map(drop).ok_or(Errno::MFILE)),
        None => Ok(()),
    }
}

/// `flags` is the whole type argument.
pub fn track_stream(fd: Fd, api: Api, domain: c_int, flags: c_int) {
    let options = || {
        let native = (domain == AF_IB).then(|| (Ipv6Addr::UNSPECIFIED, 0).into());
        Some(Options { native, ..api.options() })
    };
    let (rdma, pinned) = match (api, settings().connect) {
        _ if domain != AF_IB && exclusion::allows_program() == Some(false) => (None, Some(Reason::Excluded)),
        (Api::Libc, _) if !upstream::rules().allow(RuleKind::Stream, || domain) => (None, Some(Reason::PreloadConfig)),
        (Api::Libc, Some(Connect::UpstreamFork)) if flags == libc::SOCK_STREAM => {
            (options(), Some(Reason::UpstreamFork))
        }
        (Api::Libc, None) | (_, Some(Connect::TcpFirst)) if domain != AF_IB => (None, None),
        _ => (options(), None),
    };
    lifetime::track(fd, flags, Inherited { rdma, pinned, ..Inherited::default() });
}

/// What the rules make of a connection whose `socket` call we have not seen.
fn judge_foreign(fd: Fd) -> Inherited {
    let domain = || tcp::integer_option(fd, libc::SOL_SOCKET, libc::SO_DOMAIN).unwrap_or(libc::AF_UNSPEC);
    let excluded = (exclusion::allows_program() == Some(false)).then_some(Reason::Excluded);
    let unlisted = || (!upstream::rules().allow(RuleKind::Stream, domain)).then_some(Reason::PreloadConfig);
    Inherited { pinned: excluded.or_else(unlisted), ..Inherited::default() }
}

/// For a connection that was accepted from a listener which we do not follow, such as an inherited one.
pub fn track_orphan(fd: Fd, flags: c_int) {
    adopt_accepted(fd, flags, judge_foreign(fd));
}

/// The word of another program's library that a TCP socket may be adopted.
pub struct Offer {
    passage: Passage,
    is_connector: bool,
}

impl Offer {
    pub fn find(fd: Fd, passage: Passage) -> Option<Self> {
        marks::find_offer(fd, passage, passage == Passage::Exec).map(|is_connector| Self { passage, is_connector })
    }

    /// Starts to follow the socket.
    pub fn accept(self, fd: Fd) {
        let Some(socket) = lifetime::track(fd, 0, judge_foreign(fd)) else { return };
        socket.call(fd, |kind, cx| {
            cx.kernel.set_connector(self.is_connector);
            cx.holders.note_arrival(self.passage);
            cx.read_status_flags();
            cx.read_options();
            if !cx.preferences.has_kernel_option() {
                cx.attachments().error_queue().expect_late_copies();
            }
            cx.reload_counts();
            kind.refresh(cx);
            cx.publish(kind.report(cx));
        });
    }
}

/// For a TCP socket that we do not follow, and of which a copy is made that its other holders cannot find.
pub fn note_escape(fd: Fd) {
    Mark::Escaped.set(fd);
}
