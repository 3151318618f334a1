//! Serves one client, on a thread of its own.

use super::Options;
use super::link::{Arrival, Buffer, Link, Message, wait};
use super::summary::{self, Latencies};
use crate::output::Context;
use rdma::verbs::Id;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long to wait for a disconnect event after a request has failed. On iWARP a disconnect first fails the
/// outstanding requests, and its event follows a little later.
const ANNOUNCEMENT_LIMIT: Duration = Duration::from_secs(10);

/// Eventfds by which the server's first thread tells a session that its client has disconnected, or that it must
/// stop. Nobody clears them.
#[derive(Clone, Copy)]
pub struct Signals<'a> {
    pub disconnected: BorrowedFd<'a>,
    pub stop: BorrowedFd<'a>,
}

enum End {
    Disconnected,
    Stopped,
    Failed(String),
}

impl From<String> for End {
    fn from(failure: String) -> Self {
        Self::Failed(failure)
    }
}

struct Session<'a> {
    options: &'a Options,
    signals: Signals<'a>,
    link: Link,
}

impl Session<'_> {
    fn next(&mut self) -> Result<Arrival, End> {
        let Signals { disconnected, stop } = self.signals;
        let deadline = Instant::now() + self.options.timeout;
        loop {
            match self.link.next()? {
                Some(Arrival::Failure(reason)) => {
                    return Err(match wait([disconnected, stop], Some(Instant::now() + ANNOUNCEMENT_LIMIT))? {
                        Some([true, _]) if reason.to_lowercase().contains("flush") => End::Disconnected,
                        _ => End::Failed(reason.into()),
                    });
                }
                Some(arrival) => return Ok(arrival),
                None => {}
            }
            match wait([self.link.channel(), disconnected, stop], Some(deadline))? {
                None => return Err(End::Failed("no answer".into())),
                Some([_, _, true]) => return Err(End::Stopped),
                Some([false, true, _]) => return Err(End::Disconnected),
                Some(_) => {}
            }
        }
    }

    fn next_description(&mut self) -> Result<Message, End> {
        match self.next()? {
            Arrival::Message(message) => Ok(message),
            _ => Err(End::Failed("a read completed that was never posted".into())),
        }
    }

    fn finish_round(&mut self, source: Message) -> Result<(), End> {
        let (length, size) = (source.length.get(), self.options.size);
        if length > size {
            return Err(End::Failed(format!("its {length} bytes exceed this server's -S {size}")));
        }
        self.link.read(source)?;
        if !matches!(self.next()?, Arrival::ReadDone) {
            return Err(End::Failed("it spoke out of turn".into()));
        }
        let mut text = vec![0; length as usize];
        self.link.copy(Buffer::Sink, &mut text);
        if self.options.verbose {
            summary::show("server ", &text)?;
        }
        self.link.send(Message::default())?;
        let sink = self.next_description()?;
        self.link.fill(Buffer::Reply, &text);
        self.link.write(sink, (summary::text_of(&text).len() + 1).min(length.min(sink.length.get()) as usize))?;
        Ok(self.link.send(Message::default())?)
    }

    fn rounds(&mut self, latencies: &mut Latencies) -> Result<(), String> {
        // If the client answers fast enough, no round ever sleeps, which is where `stop` is noticed. So check it
        // before each round.
        while wait([self.signals.stop], Some(Instant::now()))?.is_none() {
            let source = match self.next_description() {
                Err(End::Disconnected) if latencies.rounds() != 0 => break,
                source => source,
            };
            let start = Instant::now();
            match source.and_then(|source| self.finish_round(source)) {
                Ok(()) => latencies.record(start.elapsed()),
                Err(End::Stopped) => break,
                Err(End::Disconnected) => return Err(format!("it left in round {}", latencies.rounds() + 1)),
                Err(End::Failed(failure)) => return Err(failure),
            }
        }
        Ok(())
    }
}

pub fn serve(options: &Options, request: &Arc<Id>, signals: Signals, latencies: &mut Latencies) -> Result<(), String> {
    let accept = |link| request.open_for_reads(true).context("cannot accept").map(|()| link);
    let link = Link::new(request, options.size as usize).and_then(accept).inspect_err(|_| request.reject())?;
    let mut session = Session { options, signals, link };
    let outcome = session.rounds(latencies);
    session.link.disconnect();
    outcome
}
