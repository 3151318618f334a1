//! The client. Its one thread takes the connection's events and its completions.

use super::Options;
use super::interrupt::Interrupt;
use super::link::{Arrival, Buffer, Link, wait};
use super::summary::{self, Latencies};
use crate::output::{self, Context, Outcome};
use rdma::verbs::{EventChannel, EventKind, Id};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

const RESOLUTION_LIMIT: Duration = Duration::from_secs(5);
/// After Ctrl-C the round under way may finish, so that the server sees a clean end.
const GRACE: Duration = Duration::from_secs(2);

struct Client<'a> {
    options: &'a Options,
    channel: &'a Arc<EventChannel>,
    interrupt: &'a Interrupt,
    is_interrupted: bool,
    latencies: Latencies,
}

/// The text of a round: its number, and then letters that shift with each round.
fn text(round: u64, size: usize) -> Vec<u8> {
    let letters = (b'A'..=b'z').cycle().skip((round % 58) as usize);
    format!("rdma-ping-{round}: ").bytes().chain(letters).take(size - 1).chain([0]).collect()
}

impl Client<'_> {
    /// Takes the connection's next event, if there is one. The events that end it are errors.
    fn take_event(&self) -> Result<Option<EventKind>, String> {
        match self.channel.next_event().map(|event| event.kind) {
            Some(EventKind::Rejected) => Err("refused: is `rsrs ping -s` running there, on this port?".into()),
            Some(EventKind::Stale) => Err("refused: the server still had an old connection of ours; try again".into()),
            Some(EventKind::Unreachable(error)) => Err(format!("unreachable over RDMA: {error}")),
            Some(EventKind::Disconnected) => Err("the server has disconnected; is its -S large enough?".into()),
            Some(EventKind::DeviceRemoved) => Err("the device was removed".into()),
            other => Ok(other),
        }
    }

    fn await_event(&self, is_awaited: fn(&EventKind) -> bool) -> Result<(), String> {
        let deadline = Instant::now() + self.options.timeout;
        while !self.take_event()?.as_ref().is_some_and(is_awaited) {
            if let [_, true] = wait([self.channel.fd(), self.interrupt.as_fd()], Some(deadline))?.ok_or("no answer")? {
                return Err("interrupted".into());
            }
        }
        Ok(())
    }

    fn connect(&self, source: Option<SocketAddr>, server: SocketAddr) -> Result<Link, String> {
        let id = Arc::new(Id::new(self.channel, 0).context("cannot make an id")?);
        id.resolve_address(source, server, RESOLUTION_LIMIT).context("no RDMA device has a route there")?;
        self.await_event(|kind| matches!(kind, EventKind::AddressResolved))?;
        id.resolve_route(RESOLUTION_LIMIT).context("cannot resolve the route")?;
        self.await_event(|kind| matches!(kind, EventKind::RouteResolved))?;
        let link = Link::new(&id, self.options.size as usize)?;
        id.open_for_reads(false).context("cannot connect")?;
        self.await_event(|kind| matches!(kind, EventKind::Established)).map(|()| link)
    }

    /// Sends the server the address and key of `buffer`, and waits for its answer, which says that it has read or
    /// written the buffer.
    fn offer(&mut self, link: &mut Link, buffer: Buffer) -> Result<(), String> {
        link.send(link.describe(buffer))?;
        let mut deadline = Instant::now() + if self.is_interrupted { GRACE } else { self.options.timeout };
        loop {
            match link.next()? {
                Some(Arrival::Failure(reason)) => return self.take_event().and(Err(reason.into())),
                Some(_) => return Ok(()),
                None => {}
            }
            match wait([link.channel(), self.channel.fd(), self.interrupt.as_fd()], Some(deadline))? {
                None => return Err("no answer".into()),
                Some([false, true, _]) => drop(self.take_event()?),
                Some([_, _, true]) if self.interrupt.take() => {
                    (self.is_interrupted, deadline) = (true, deadline.min(Instant::now() + GRACE));
                }
                Some(_) => {}
            }
        }
    }

    fn round(&mut self, link: &mut Link) -> Result<(), String> {
        let sent = text(self.latencies.rounds(), self.options.size as usize);
        let mut returned = vec![0; sent.len()];
        link.fill(Buffer::Source, &sent);
        link.fill(Buffer::Sink, &returned);
        let start = Instant::now();
        self.offer(link, Buffer::Source)?;
        self.offer(link, Buffer::Sink)?;
        let time = start.elapsed();
        link.copy(Buffer::Sink, &mut returned);
        if self.options.verbose {
            summary::show("", &returned)?;
        }
        if self.options.validate && returned != sent {
            return Err("the text came back changed".into());
        }
        self.latencies.record(time);
        Ok(())
    }

    fn rounds(&mut self, link: &mut Link) -> Result<(), String> {
        let count = self.options.count;
        while count == 0 || self.latencies.rounds() < count {
            // If the server answers fast enough, no round ever sleeps in `wait`, which is where a signal is
            // noticed. So check for one here too.
            if self.is_interrupted || self.interrupt.take() {
                return if count == 0 && self.latencies.rounds() != 0 { Ok(()) } else { Err("interrupted".into()) };
            }
            self.round(link).context(format!("round {}", self.latencies.rounds() + 1))?;
        }
        Ok(())
    }
}

pub fn run(
    options: &Options,
    channel: &Arc<EventChannel>,
    interrupt: &Interrupt,
    source: Option<SocketAddr>,
    server: SocketAddr,
) -> Outcome {
    let mut client = Client { options, channel, interrupt, is_interrupted: false, latencies: Latencies::new()? };
    let outcome = client.connect(source, server).and_then(|mut link| {
        let outcome = client.rounds(&mut link);
        link.disconnect();
        outcome
    });
    let has_passed = outcome.context(server).inspect_err(|failure| output::error(failure)).is_ok();
    client.latencies.conclude(&format!("{server}, {} bytes", options.size), has_passed)
}
