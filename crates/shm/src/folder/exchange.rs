//! The messages by which two ends in the folder show that they know one connection's initial sequence numbers.
//!
//! They are those of the `proof` crate. `HELLO` precedes the first, and the memfd comes with the last.

use crate::passing::HELLO;
use proof::{Claim, Confirmation, PendingCall, Randomness};

/// The bits of each number that stay out of the name.
const SECRET_BITS: u32 = 20;

/// The sequence numbers of the first byte in each direction. NAT does not change them, and a proxy does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SequenceNumbers {
    pub own: u32,
    pub peer: u32,
}

impl SequenceNumbers {
    /// What both ends may tell anybody. It confirms no guess at the other bits.
    pub fn public_part(self) -> u32 {
        let [own, peer] = [self.own, self.peer].map(|number| number >> SECRET_BITS);
        own.min(peer) << (u32::BITS - SECRET_BITS) | own.max(peer)
    }
}

/// The device and inode of the listener's socket file. With these in the key, a stranger who has the two ends talk to sockets
/// of his own cannot pass their messages on, and so collect the memfd.
pub type Place = (u64, u64);

fn with_claim<R>(caller: u32, listener: u32, (device, inode): Place, body: impl FnOnce(&Claim) -> R) -> R {
    let (password, place) = ([caller, listener].map(u32::to_be_bytes), [device, inode].map(u64::to_be_bytes));
    body(&Claim { password: password.as_flattened(), purpose: &HELLO, place: place.as_flattened() })
}

/// The caller's side of an exchange, and its first message.
pub fn call(numbers: SequenceNumbers, place: Place, random: Randomness) -> (PendingCall, Vec<u8>) {
    let (call, share) = with_claim(numbers.own, numbers.peer, place, |claim| PendingCall::begin(claim, random));
    (call, [&HELLO[..], &share].concat())
}

/// The listener's answer to a first message, and the confirmation that will prove the caller.
pub fn answer(
    numbers: SequenceNumbers,
    place: Place,
    random: Randomness,
    first: &[u8],
) -> Option<(Vec<u8>, Confirmation)> {
    let share = first.strip_prefix(&HELLO)?;
    with_claim(numbers.peer, numbers.own, place, |claim| proof::answer(claim, random, share))
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use super::*;

    const NUMBERS: SequenceNumbers = SequenceNumbers { own: 0x1234_5678, peer: 0x9abc_def0 };
    const MIRRORED: SequenceNumbers = SequenceNumbers { own: NUMBERS.peer, peer: NUMBERS.own };

    fn is_proven(listener: SequenceNumbers, place: Place) -> bool {
        let (call, first) = call(NUMBERS, (1, 2), [1; _]);
        let (answer, expected) = answer(listener, place, [2; _], &first).unwrap();
        call.finish(&answer).inspect(|confirmation| assert_eq!(*confirmation, expected)).is_some()
    }

    #[test]
    fn only_the_other_end_at_the_same_socket_is_proven() {
        assert!(is_proven(MIRRORED, (1, 2)));
        assert!(!is_proven(MIRRORED, (1, 3)));
        assert!(!is_proven(NUMBERS, (1, 2)));
        assert!(!is_proven(SequenceNumbers { own: MIRRORED.own ^ 1, ..MIRRORED }, (1, 2)));
        assert!(!is_proven(SequenceNumbers { peer: MIRRORED.peer ^ 1, ..MIRRORED }, (1, 2)));
    }

    #[test]
    fn the_name_has_only_the_high_bits() {
        assert_eq!([NUMBERS, MIRRORED].map(SequenceNumbers::public_part), [0x12_39ab; 2]);
    }
}
