//! The messages by which two ends show that they know one connection's initial sequence numbers. It does no I/O.
//!
//! The numbers are a weak secret, so they are the password of SPAKE2: each exchange tests one guess, and nothing in it lets
//! a further one be tested later.
//!
//! | From | Message |
//! |---|---|
//! | caller | `HELLO` and its share |
//! | listener | its share and its confirmation |
//! | caller | its confirmation, with the memfd |

use crate::passing::HELLO;
use rand_core::{CryptoRng, RngCore, impls};
use sha2::{Digest, Sha256};
use spake2::{Ed25519Group, Identity, Password, Spake2};

const SHARE_BYTES: usize = 33;
pub const CONFIRMATION_BYTES: usize = 32;
pub const LONGEST_MESSAGE: usize = SHARE_BYTES + CONFIRMATION_BYTES;
/// The bits of each number that stay out of the name.
const SECRET_BITS: u32 = 20;

pub type Confirmation = [u8; CONFIRMATION_BYTES];
/// Fresh for each exchange.
pub type Randomness = [u8; 64];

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

/// Gives SPAKE2 bytes that were drawn beforehand, because its interface has no room for a failure.
struct Drawn(Randomness);

impl CryptoRng for Drawn {}

impl RngCore for Drawn {
    fn next_u32(&mut self) -> u32 {
        impls::next_u32_via_fill(self)
    }

    fn next_u64(&mut self) -> u64 {
        impls::next_u64_via_fill(self)
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        for part in bytes.chunks_mut(self.0.len()) {
            part.copy_from_slice(&self.0[..part.len()]);
            self.0 = sha2::Sha512::digest(self.0).into();
        }
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), rand_core::Error> {
        self.fill_bytes(bytes);
        Ok(())
    }
}

fn password(caller: u32, listener: u32) -> Password {
    Password::new([caller.to_be_bytes(), listener.to_be_bytes()].as_flattened())
}

fn identities((device, inode): Place) -> [Identity; 2] {
    [Identity::new(&HELLO), Identity::new([device.to_be_bytes(), inode.to_be_bytes()].as_flattened())]
}

fn confirmation(key: &[u8], role: &str) -> Confirmation {
    Sha256::new_with_prefix(role).chain_update(key).finalize().into()
}

pub struct PendingCall(Spake2<Ed25519Group>);

impl PendingCall {
    /// Also returns the first message.
    pub fn begin(numbers: SequenceNumbers, place: Place, random: Randomness) -> (Self, Vec<u8>) {
        let ([caller, listener], password) = (identities(place), password(numbers.own, numbers.peer));
        let (state, share) = Spake2::start_a_with_rng(&password, &caller, &listener, Drawn(random));
        (Self(state), [&HELLO[..], &share].concat())
    }

    /// The last message, if the listener's `answer` proves it.
    pub fn finish(self, answer: &[u8]) -> Option<Confirmation> {
        let (share, confirmed) = answer.split_at_checked(SHARE_BYTES)?;
        let key = self.0.finish(share).ok()?;
        (confirmed == confirmation(&key, "listener")).then(|| confirmation(&key, "caller"))
    }
}

/// The listener's answer to a first message, and the confirmation that will prove the caller.
pub fn answer(
    numbers: SequenceNumbers,
    place: Place,
    random: Randomness,
    first: &[u8],
) -> Option<(Vec<u8>, Confirmation)> {
    let theirs = first.strip_prefix(&HELLO).filter(|share| share.len() == SHARE_BYTES)?;
    let ([caller, listener], password) = (identities(place), password(numbers.peer, numbers.own));
    let (state, share) = Spake2::<Ed25519Group>::start_b_with_rng(&password, &caller, &listener, Drawn(random));
    let key = state.finish(theirs).ok()?;
    Some(([&share[..], &confirmation(&key, "listener")].concat(), confirmation(&key, "caller")))
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use super::*;

    const NUMBERS: SequenceNumbers = SequenceNumbers { own: 0x1234_5678, peer: 0x9abc_def0 };
    const MIRRORED: SequenceNumbers = SequenceNumbers { own: NUMBERS.peer, peer: NUMBERS.own };

    fn is_proven(listener: SequenceNumbers, place: Place) -> bool {
        let (call, first) = PendingCall::begin(NUMBERS, (1, 2), [1; _]);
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
