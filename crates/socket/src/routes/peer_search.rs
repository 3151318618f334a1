//! The route of a connection that waits for its peer on this host to join the rendezvous. Bytes still take TCP.

use super::backoff::Backoff;
use super::change::Change;
use super::services::{Bet, ServiceScore};
use crate::common::{Context, Probes};
use crate::interface::Event;
use runtime::log::{debug, warn};
use shared::reason::Reason;
use shm::rendezvous::{Failure, Progress, Rendezvous};

pub struct PeerSearch {
    backoff: Backoff,
    /// `None` only between the end of the rendezvous and the change of route.
    rendezvous: Option<Rendezvous>,
    bet: Option<Bet>,
    is_in_folder: bool,
}

/// Plans the next try after a rendezvous has failed.
pub fn note_failure(backoff: &mut Backoff, cx: &mut Context, failure: Failure) {
    let reason = match failure {
        Failure::Contended | Failure::NotLocal => return backoff.retry_soon(),
        Failure::Queued => return backoff.retry_in_turn(),
        // Only the caller pauses. If both did, they would meet each other again and again, and never their true peers.
        Failure::WrongCaller => {
            backoff.check_at_once();
            return backoff.explain(cx, Reason::UntrustedPeer);
        }
        Failure::HungUp => Reason::PeerOnTcp,
        Failure::Untrusted => Reason::UntrustedPeer,
        Failure::Unproven => {
            Probes::note_need();
            Reason::NoProof
        }
        Failure::UnusableFolder => Reason::FolderUnusable,
        Failure::TooManyGuesses => {
            if backoff.reason() != Reason::TooManyGuesses {
                warn!("descriptor {}: {}", cx.fd().0, Reason::TooManyGuesses.words());
            }
            Reason::TooManyGuesses
        }
        Failure::System(error) => {
            debug!("descriptor {}: cannot set up a fast path: {error}", cx.fd().0);
            Reason::NoResources
        }
    };
    backoff.retry_later();
    backoff.explain(cx, reason);
}

impl PeerSearch {
    pub fn new(cx: &mut Context, backoff: Backoff, rendezvous: Rendezvous) -> Self {
        let bet = backoff.is_early().then(|| ServiceScore::of(cx)).flatten().map(Bet::on);
        let is_in_folder = matches!(rendezvous, Rendezvous::InFolder(_));
        Self { backoff, rendezvous: Some(rendezvous), bet, is_in_folder }
    }

    pub fn backoff(&self) -> Backoff {
        self.backoff
    }

    pub fn count_call(&mut self, bytes: usize) -> bool {
        self.backoff.count_call(bytes)
    }

    /// Checks whether the peer has come.
    pub fn step(&mut self, cx: &mut Context) -> Option<Change> {
        match self.rendezvous.take()?.step() {
            Ok(Progress::Met(meeting)) => Some(Change::Met(meeting)),
            Ok(Progress::Advanced(rendezvous)) => {
                self.rendezvous = Some(rendezvous);
                self.backoff.check_at_once();
                None
            }
            Ok(Progress::Waiting(rendezvous)) => {
                self.rendezvous = Some(rendezvous);
                if self.backoff.check_rendezvous_again() {
                    return None;
                }
                if self.is_in_folder {
                    self.backoff.note_miss_in_folder();
                }
                self.backoff.retry_later();
                Some(self.end(false))
            }
            Err(failure) => {
                note_failure(&mut self.backoff, cx, failure);
                Some(Change::BackOff)
            }
        }
    }

    /// Withdraws from the rendezvous. If the peer has just mapped our segment, the ends have met after all.
    fn end(&mut self, is_final: bool) -> Change {
        self.rendezvous.take().and_then(|rendezvous| rendezvous.abandon(is_final)).map_or(Change::BackOff, Change::Met)
    }

    /// Ends the rendezvous, because the program needs its descriptor.
    pub fn give_up(&mut self, cx: &mut Context) -> Change {
        self.backoff.retry_later();
        self.backoff.explain(cx, Reason::NoResources);
        self.end(false)
    }

    /// Lets later connections to the same service start early, or passes on the bet that this one has.
    pub fn note_meeting(&mut self, cx: &mut Context) -> Option<Bet> {
        // A rendezvous in the folder costs too much for an early start.
        if self.bet.is_none() && !self.is_in_folder {
            ServiceScore::of(cx).inspect(|service| service.note_busy_connection());
        }
        self.bet.take()
    }

    /// If the event ends the rendezvous, the route that follows is told of it too.
    pub fn on(&mut self, event: Event) -> Option<Change> {
        match event {
            Event::Shutdown(_)
            | Event::Disconnect
            | Event::Demote(_)
            | Event::CloseDuringCall
            | Event::Close { is_last: true } => Some(self.end(true)),
            Event::HandOver(_) | Event::Fork | Event::Close { is_last: false } | Event::Exec { .. } => {
                Some(self.end(false))
            }
            Event::OptionSet { .. }
            | Event::PrepareHandOver(_)
            | Event::PrepareFork
            | Event::PrepareExit
            | Event::UnseenWait
            | Event::SetExposed
            | Event::Forked
            | Event::Renumber => None,
        }
    }
}
