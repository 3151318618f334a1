//! What Linux TCP would report, derived from the state of the transport.

use std::net::Shutdown;

use rustix::event::PollFlags;

use crate::protocol::Ending;
use crate::transport::{Batching, COPY_PIECE, Transport};
use sys::buffer::{Sink, Source};
use sys::{Errno, Result};

/// The outcome of the connect, whatever happened later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Connecting,
    Connected,
    Failed(Errno),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RdmaReadiness {
    /// IN, OUT, RDHUP, HUP and ERR as Linux TCP reports them. Empty while connecting. After the first `riowrite`,
    /// WRBAND says that another one would not block.
    pub events: PollFlags,
    /// Grows with each arrival of data, end of file or an error.
    pub input_edge: u64,
    /// Grows when the stream turns writable after the connect or after a short send.
    pub output_edge: u64,
}

pub struct StreamState {
    pub status: Status,
    pub transport: Option<Transport>,
    /// The state has changed, and `Observer::changed` has not been called for that yet.
    pub changed: bool,
    pub error: Option<Errno>,
    read_shut: bool,
    write_shut: bool,
    /// Both directions were cut short, as by TCP's RST.
    reset: bool,
    /// A send was short, or the connect is under way. `output_edge` grows when the stream next turns writable.
    awaits_room: bool,
    /// The application uses direct placement.
    uses_placement: bool,
    input_edge: u64,
    output_edge: u64,
}

impl StreamState {
    pub fn new() -> Self {
        Self {
            status: Status::Connecting,
            transport: None,
            changed: false,
            error: None,
            read_shut: false,
            write_shut: false,
            reset: false,
            awaits_room: true,
            uses_placement: false,
            input_edge: 0,
            output_edge: 0,
        }
    }

    pub fn establish(&mut self, transport: Transport) {
        (self.status, self.transport, self.changed) = (Status::Connected, Some(transport), true);
        self.progress(Batching::Flush);
    }

    pub fn fail_to_connect(&mut self, error: Errno) {
        if self.status == Status::Connecting {
            self.status = Status::Failed(error);
            self.abort_with(error);
        }
    }

    /// Handles completions and posts what is due. Returns whether there were completions.
    pub fn progress(&mut self, batching: Batching) -> bool {
        let Some(transport) = &mut self.transport else { return false };
        let input = |transport: &Transport| (transport.protocol().unread(), transport.protocol().peer_ending());
        let before = input(transport);
        let progressed = transport.poll();
        self.input_edge += u64::from(input(transport) != before);
        self.changed |= progressed;
        transport.transmit(batching);
        self.update_status();
        progressed
    }

    pub fn arm(&mut self) -> bool {
        if let Some(transport) = &mut self.transport {
            transport.arm();
        }
        self.progress(Batching::Flush)
    }

    /// Fails the transport because the peer's end is gone. It polls first, since what the peer sent earlier may still
    /// be in the completion queue.
    pub fn lose_peer(&mut self, reason: &str) {
        self.progress(Batching::Coalesce);
        if let Some(transport) = &mut self.transport {
            transport.fail(reason);
        }
        self.update_status();
    }

    /// Call it after each use of the transport. It sets the error that TCP would report if the stream was cut short,
    /// and counts an output edge if the stream has turned writable.
    pub(super) fn update_status(&mut self) {
        let Some(transport) = &self.transport else { return };
        let peer_done = self.peer_ending() != Ending::Open;
        let cut_short = if transport.protocol().is_disconnected() {
            transport.unsent() > 0
        } else {
            transport.has_failed() && !(peer_done && self.write_shut && transport.unsent() == 0)
        };
        if cut_short {
            let loss = if transport.has_timed_out() { Errno::TIMEDOUT } else { Errno::CONNRESET };
            self.abort_with(if peer_done { Errno::PIPE } else { loss });
        }
        if self.awaits_room && self.is_writable() {
            self.awaits_room = false;
            self.output_edge += 1;
        }
    }

    fn abort_with(&mut self, error: Errno) {
        if !self.reset {
            (self.reset, self.error) = (true, Some(error));
            self.count_both_edges();
        }
    }

    fn count_both_edges(&mut self) {
        self.changed = true;
        self.input_edge += 1;
        self.output_edge += 1;
    }

    fn peer_ending(&self) -> Ending {
        self.transport.as_ref().map_or(Ending::Open, |transport| transport.protocol().peer_ending())
    }

    fn input_ended(&self) -> bool {
        self.read_shut || self.reset || self.peer_ending() != Ending::Open
    }

    fn output_ended(&self) -> bool {
        self.write_shut || self.reset
    }

    fn is_writable(&self) -> bool {
        self.output_ended()
            || self.peer_ending() == Ending::Disconnected
            || self.transport.as_ref().is_some_and(Transport::is_writable)
    }

    pub fn unread(&self) -> usize {
        self.transport.as_ref().map_or(0, |transport| transport.protocol().unread())
    }

    pub fn unsent(&self) -> usize {
        self.transport.as_ref().filter(|_| !self.reset).map_or(0, Transport::unsent)
    }

    pub fn send(&mut self, source: &mut Source) -> Result<usize> {
        self.progress(Batching::Coalesce);
        if self.output_ended() {
            return Err(self.error.take().unwrap_or(Errno::PIPE));
        }
        let wanted = source.remaining();
        if wanted > 0 && self.peer_ending() == Ending::Disconnected {
            // On TCP the first write after the peer's close succeeds, and only the reset that answers it fails the
            // socket. Do the same: discard these bytes, and fail the next call.
            source.skip(wanted);
            self.abort_with(Errno::PIPE);
            return Ok(wanted);
        }
        let taken = self.transport.as_mut().ok_or(Errno::AGAIN)?.write(source);
        self.awaits_room |= taken < wanted;
        self.update_status();
        if taken == 0 && wanted > 0 { Err(source.refusal(COPY_PIECE)) } else { Ok(taken) }
    }

    pub fn receive(&mut self, sink: &mut Sink, peek: bool) -> Result<usize> {
        self.progress(Batching::Coalesce);
        if let Some(transport) = self.transport.as_mut().filter(|transport| transport.protocol().unread() > 0) {
            let copied = transport.read(sink, peek);
            self.update_status();
            return if sink.has_faulted() { Err(Errno::FAULT) } else { Ok(copied) };
        }
        if self.peer_ending() == Ending::Open
            && let Some(error) = self.error.take()
        {
            return Err(error);
        }
        if self.input_ended() { Ok(0) } else { Err(Errno::AGAIN) }
    }

    pub fn readiness(&self) -> RdmaReadiness {
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, self.input_ended() || self.unread() > 0);
        events.set(PollFlags::OUT, self.is_writable());
        events.set(PollFlags::WRBAND, self.is_ready_to_place());
        events.set(PollFlags::RDHUP, self.input_ended());
        events.set(PollFlags::HUP, self.input_ended() && self.output_ended());
        events.set(PollFlags::ERR, self.error.is_some());
        RdmaReadiness { events, input_edge: self.input_edge, output_edge: self.output_edge }
    }

    pub fn shutdown(&mut self, how: Shutdown) -> Result<()> {
        self.progress(Batching::Coalesce);
        let was_closed = self.reset || (self.write_shut && self.peer_ending() != Ending::Open);
        let transport = self.transport.as_mut().ok_or(Errno::NOTCONN)?;
        self.read_shut |= how != Shutdown::Write;
        self.write_shut |= how != Shutdown::Read;
        if self.write_shut {
            transport.end(if self.read_shut { Ending::Disconnected } else { Ending::Shutdown });
        }
        self.count_both_edges();
        self.update_status();
        if was_closed { Err(Errno::NOTCONN) } else { Ok(()) }
    }

    pub fn place(&mut self, source: &mut Source, offset: u64) -> Result<usize> {
        self.uses_placement = true;
        self.progress(Batching::Flush);
        if self.is_placing_over() {
            return Err(self.error.take().unwrap_or(Errno::PIPE));
        }
        let result = self.transport.as_mut().ok_or(Errno::NOTCONN)?.place(source, offset);
        self.awaits_room |= source.remaining() > 0;
        self.update_status();
        result
    }

    fn is_placing_over(&self) -> bool {
        let is_gone = self.transport.as_ref().is_some_and(Transport::has_failed);
        is_gone || self.output_ended() || self.peer_ending() == Ending::Disconnected
    }

    fn is_ready_to_place(&self) -> bool {
        self.uses_placement && (self.is_placing_over() || self.transport.as_ref().is_some_and(Transport::can_place))
    }

    pub fn has_backlog(&self) -> bool {
        self.transport.as_ref().is_some_and(Transport::has_backlog)
    }
}
