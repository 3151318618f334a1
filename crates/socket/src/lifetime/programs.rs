//! What the start of another program does to the sockets.
//!
//! An inheritable connection is *lent* if it can be: it is on TCP only for as long as the program may hold it. Any other
//! inheritable socket is handed over for good.

use super::handover::{demote, hand_over_unless_shared};
use super::process::{inheritable_fd, replace_sockets_of_dead_peers};
use crate::common::{Context, NewProgram};
use crate::interface::Event;
use crate::kinds::Kind;
use crate::socket::{SOCKETS, Socket};
use runtime::table::Handle;
use rustix::net::sockopt;
use shared::reason::Reason;
use std::time::Duration;
use sys::{Fd, process, tcp};

/// What becomes of a socket, and at which of its numbers.
#[derive(Clone, Copy)]
enum Fate {
    NotInherited,
    Lent(Fd),
    HandedOver(Fd),
}

/// Asks all peers for their recalls first, so that the waits overlap.
fn lend_sockets(program: &NewProgram) -> Vec<(Handle<Socket>, Fate)> {
    let closes_others = program.is_exec && process::owns_memory();
    let begin = |socket: Handle<Socket>| {
        let mut locked = socket.lock();
        let fate = match inheritable_fd(&mut locked) {
            Some(fd) if locked.call_exactly(fd, |kind, cx| kind.begin_lending(cx, program)) => Fate::Lent(fd),
            fd => fd.map_or(Fate::NotInherited, Fate::HandedOver),
        };
        let prepare = |kind: &mut Kind, cx: &mut Context| kind.on(cx, Event::PrepareHandOver(Reason::Exec));
        match fate {
            Fate::HandedOver(fd) => locked.call_exactly(fd, prepare),
            Fate::NotInherited if closes_others => locked.call_on_any(prepare),
            Fate::NotInherited | Fate::Lent(_) => {}
        }
        drop(locked);
        (socket, fate)
    };
    for socket in SOCKETS.objects().iter().filter(|socket| socket.attachments().notifier().is_some()) {
        let mut locked = socket.lock();
        inheritable_fd(&mut locked).into_iter().for_each(|fd| locked.call_exactly(fd, Kind::prepare_lending));
    }
    let mut fates: Vec<_> = SOCKETS.objects().into_iter().map(begin).collect();
    for (socket, fate) in &mut fates {
        if let Fate::Lent(fd) = *fate
            && !socket.lock().call_exactly(fd, Kind::finish_lending)
        {
            *fate = Fate::HandedOver(fd);
        }
    }
    fates
}

/// The highest number at which the new program may find a socket to adopt.
fn highest_lent(fates: &[(Handle<Socket>, Fate)]) -> Option<Fd> {
    let lent = fates.iter().filter(|(_, fate)| matches!(fate, Fate::Lent(_)));
    lent.filter_map(|(socket, _)| socket.lock().common().descriptors.numbers().iter().map(|fd| fd.0).max())
        .max()
        .map(Fd)
}

/// Another process is about to start a program with every descriptor that is not closed on exec. The caller is that process
/// if it `is_vfork_child`. Returns `highest_lent`.
pub fn before_spawn(is_vfork_child: bool) -> Option<Fd> {
    replace_sockets_of_dead_peers();
    let fates = lend_sockets(&NewProgram::new(is_vfork_child));
    for (socket, fate) in &fates {
        if let Fate::HandedOver(fd) = *fate {
            demote(socket, fd, Reason::Exec);
        }
    }
    highest_lent(&fates)
}

/// A socket that an exec takes from this program. Dropping this takes the preparations back, for an exec that has failed.
pub struct Departure {
    socket: Handle<Socket>,
    /// The new program may have been told that it is the only holder.
    is_released: bool,
    /// The program's `SO_LINGER`, if we have changed it.
    linger: Option<Option<Duration>>,
}

/// Also returns `highest_lent`.
pub fn before_exec() -> (Vec<Departure>, Option<Fd>) {
    let fates = lend_sockets(&NewProgram::new(true));
    let (mut departures, highest) = (Vec::new(), highest_lent(&fates));
    for (socket, fate) in fates {
        if let Fate::HandedOver(fd) = fate {
            hand_over_unless_shared(&socket, fd, Reason::Exec);
            continue;
        }
        let is_lent = matches!(fate, Fate::Lent(_));
        let (is_released, linger) = socket.lock().call_on_any(|kind, cx| {
            let is_last = cx.holders.depart();
            kind.on(cx, Event::Exec { is_last });
            if is_last && is_lent {
                kind.release_to_successor(cx);
            }
            // The kernel resets a connection that is closed with bytes unread, but it does not know of these.
            let resets = is_last && !cx.holders.has_outsiders() && kind.has_bytes_first(cx);
            let linger = resets.then(|| sockopt::socket_linger(cx.fd()).ok()).flatten();
            (is_last && is_lent, linger.inspect(|_| tcp::reset_on_close(cx.fd())))
        });
        departures.push(Departure { socket, is_released, linger });
    }
    (departures, highest)
}

impl Drop for Departure {
    fn drop(&mut self) {
        self.socket.lock().call_on_any(|_, cx| {
            cx.holders.rejoin();
            if self.is_released {
                cx.holders.withdraw_release(cx.fd());
            }
            if let Some(linger) = self.linger {
                let _ = sockopt::set_socket_linger(cx.fd(), linger);
            }
        });
    }
}
