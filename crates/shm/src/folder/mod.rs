//! The rendezvous of two ends in different network namespaces, at a Unix socket in a folder that both can see.
//!
//! The kernel cannot vouch for such a peer, so each end proves that it knows the connection's sequence numbers. No step
//! blocks, and no descriptor is sent or taken before the other side is proven.

pub(crate) mod exchange;
mod files;
mod guesses;

pub use exchange::SequenceNumbers;
pub use files::Folder;

use crate::channel::{Channel, credentials};
use crate::meeting::{self, Failure, LaneOffer, Meeting, OfferTerms};
use crate::passing::take_offer;
use files::NamedListener;
use guesses::Guess;
use proof::{ANSWER_BYTES, Confirmation, PendingCall, Randomness};
use rustix::rand::{GetRandomFlags, getrandom};
use sys::Errno;

/// The listener lets this many steps pass before it looks for the caller's confirmation. An honest caller has sent it by then.
/// If the connection ends sooner, a guess was of no use, so a short connection does not count as a failed one.
const STEPS_BEFORE_VERDICT: u8 = 4;

pub struct FolderRendezvous {
    numbers: SequenceNumbers,
    keeps_file: bool,
    stage: FolderStage,
}

enum FolderStage {
    /// With a caller whose first message has yet to be answered.
    Listening(NamedListener, Option<Channel>),
    Answered {
        caller: Channel,
        expected: Confirmation,
        guess: Guess,
        steps: u8,
    },
    Calling(Channel, Box<PendingCall>),
}

pub enum FolderProgress {
    Waiting(Box<FolderRendezvous>),
    /// Like `Waiting`, after a message to which the peer should answer soon.
    Advanced(Box<FolderRendezvous>),
    Offered(LaneOffer),
    Met(Meeting),
}

fn randomness() -> Result<Randomness, Errno> {
    let mut bytes = [0; _];
    getrandom(&mut bytes, GetRandomFlags::NONBLOCK).map(|_| bytes)
}

impl FolderRendezvous {
    pub fn begin(numbers: SequenceNumbers, keeps_file: bool) -> Result<Self, Failure> {
        if guesses::are_used_up() {
            return Err(Failure::TooManyGuesses);
        }
        meeting::check_room_for_offer()?;
        let (folder, name) = (Folder::open()?, files::name(numbers));
        folder.sweep();
        let stage = match folder.dial(&name)? {
            Some((listener, place)) => {
                let (call, first) = exchange::call(numbers, place, randomness()?);
                listener.send(&first).map_err(|_| Failure::Contended)?;
                FolderStage::Calling(listener, Box::new(call))
            }
            None => {
                meeting::check_room_for_listener()?;
                FolderStage::Listening(folder.listen(&name)?, None)
            }
        };
        Ok(Self { numbers, keeps_file, stage })
    }

    pub fn step(self) -> Result<FolderProgress, Failure> {
        let (Self { numbers, keeps_file, stage }, mut buffer) = (self, [0; ANSWER_BYTES + 1]);
        let at = |stage| Box::new(Self { numbers, keeps_file, stage });
        // Containers share uids, so the bells of two peers are kept apart by their processes if possible.
        let who = |peer: &Channel, uid| peer.process_number().map_or(uid, |number| number as u32 | 1 << 31);
        let terms = |peer: &Channel| credentials(peer).map(|it| OfferTerms::proven(who(peer, it.uid), keeps_file));
        let stage = match stage {
            FolderStage::Listening(listener, caller) => {
                let caller = if caller.is_some() { caller } else { listener.socket.accept()? };
                let Some(caller) = caller else {
                    return Ok(FolderProgress::Waiting(at(FolderStage::Listening(listener, None))));
                };
                match caller.peek(&mut buffer) {
                    Err(Errno::AGAIN) => FolderStage::Listening(listener, Some(caller)),
                    Err(_) if caller.is_harmless_to_close() => FolderStage::Listening(listener, None),
                    // Otherwise a stranger could have us start a holder at each step.
                    Err(_) => return Err(Failure::Untrusted),
                    Ok(first) => match Guess::allow() {
                        None => FolderStage::Listening(listener, Some(caller)),
                        Some(guess) => {
                            return answer(numbers, &listener, caller, first, guess)
                                .map(at)
                                .map(FolderProgress::Advanced);
                        }
                    },
                }
            }
            FolderStage::Answered { caller, expected, guess, steps: steps @ ..STEPS_BEFORE_VERDICT } => {
                FolderStage::Answered { caller, expected, guess, steps: steps + 1 }
            }
            FolderStage::Answered { caller, expected, guess, .. } => match caller.peek(&mut buffer) {
                Err(Errno::AGAIN) => FolderStage::Answered { caller, expected, guess, steps: u8::MAX },
                Ok(confirmation) if confirmation == expected => {
                    guess.refund();
                    let (terms, file) = (terms(&caller)?, take_offer(&caller, &expected));
                    // A caller whose connection is ending confirms without an offer.
                    let file = file.map_err(|error| if error == Errno::PROTO { Errno::PIPE } else { error });
                    let met = file.and_then(|file| meeting::accept_offer(file, &mut Some(caller), terms));
                    return met.map(FolderProgress::Met).map_err(Failure::of_offer);
                }
                Ok(_) | Err(_) => return Err(Failure::WrongCaller),
            },
            FolderStage::Calling(listener, call) => {
                match listener.peek(&mut buffer).map(|answer| (answer, Guess::allow())) {
                    Err(Errno::AGAIN) | Ok((_, None)) => FolderStage::Calling(listener, call),
                    Err(_) => return Err(Failure::Contended),
                    Ok((answer, Some(guess))) => {
                        let confirmation = call.finish(answer).ok_or(Failure::Untrusted)?;
                        guess.refund();
                        listener.skip_message();
                        let terms = terms(&listener)?;
                        return LaneOffer::make(listener, &confirmation, terms).map(FolderProgress::Offered);
                    }
                }
            }
        };
        Ok(FolderProgress::Waiting(at(stage)))
    }

    /// Gives up, and spares an honest peer a failed guess. `is_final` if the connection will have no further rendezvous.
    pub fn abandon(self, is_final: bool) {
        let mut buffer = [0; ANSWER_BYTES + 1];
        match self.stage {
            FolderStage::Listening(..) => {}
            FolderStage::Answered { caller, expected, guess, steps } => {
                let is_proven = caller.peek(&mut buffer) == Ok(&expected[..]);
                if is_proven {
                    let _ = take_offer(&caller, &expected);
                }
                if is_proven || (is_final && steps <= STEPS_BEFORE_VERDICT) {
                    guess.refund();
                }
            }
            FolderStage::Calling(listener, call) => {
                if let Ok(answer) = listener.peek(&mut buffer)
                    && let Some(guess) = Guess::allow()
                    && let Some(confirmation) = call.finish(answer)
                {
                    guess.refund();
                    let _ = listener.send(&confirmation);
                }
            }
        }
    }
}

fn answer(
    numbers: SequenceNumbers,
    listener: &NamedListener,
    caller: Channel,
    first: &[u8],
    guess: Guess,
) -> Result<FolderStage, Failure> {
    let answered = randomness().map_err(Failure::from).and_then(|random| {
        let (answer, expected) = exchange::answer(numbers, listener.place, random, first).ok_or(Failure::Untrusted)?;
        caller.skip_message();
        caller.send(&answer).map(|()| expected).map_err(|_| Failure::Contended)
    });
    match answered {
        Ok(expected) => Ok(FolderStage::Answered { caller, expected, guess, steps: 0 }),
        // The caller has been told nothing.
        Err(failure) => {
            guess.refund();
            Err(failure)
        }
    }
}
