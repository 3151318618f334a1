//! Lets two ends show that they know one password, such as a connection's initial sequence numbers. It does no I/O.
//!
//! Those are a weak secret, so this is SPAKE2: each exchange tests one guess, and nothing in it lets a further one be
//! tested later.
//!
//! | From | Message |
//! |---|---|
//! | caller | its share |
//! | listener | its share and its confirmation |
//! | caller | its confirmation |

use rand_core::{CryptoRng, RngCore, impls};
use sha2::{Digest, Sha256};
use spake2::{Ed25519Group, Identity, Password, Spake2};

pub const SHARE_BYTES: usize = 33;
pub const CONFIRMATION_BYTES: usize = 32;
pub const ANSWER_BYTES: usize = SHARE_BYTES + CONFIRMATION_BYTES;

pub type Confirmation = [u8; CONFIRMATION_BYTES];
/// Fresh for each exchange.
pub type Randomness = [u8; 64];

/// What both ends must agree on.
pub struct Claim<'a> {
    pub password: &'a [u8],
    /// Names the protocol and its version.
    pub purpose: &'a [u8],
    /// Names the channel, so that nobody can pass the messages on from one channel to another.
    pub place: &'a [u8],
}

impl Claim<'_> {
    fn parts(&self) -> (Password, Identity, Identity) {
        (Password::new(self.password), Identity::new(self.purpose), Identity::new(self.place))
    }
}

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

fn confirmation(key: &[u8], role: &str) -> Confirmation {
    Sha256::new_with_prefix(role).chain_update(key).finalize().into()
}

pub struct PendingCall(Spake2<Ed25519Group>);

impl PendingCall {
    /// Also returns the caller's share.
    pub fn begin(claim: &Claim, random: Randomness) -> (Self, Vec<u8>) {
        let (password, purpose, place) = claim.parts();
        let (state, share) = Spake2::start_a_with_rng(&password, &purpose, &place, Drawn(random));
        (Self(state), share)
    }

    /// The last message, if the listener's `answer` proves it.
    pub fn finish(self, answer: &[u8]) -> Option<Confirmation> {
        let (share, confirmed) = answer.split_at_checked(SHARE_BYTES)?;
        let key = self.0.finish(share).ok()?;
        (confirmed == confirmation(&key, "listener")).then(|| confirmation(&key, "caller"))
    }
}

/// The listener's answer to the caller's share, and the confirmation that will prove the caller.
pub fn answer(claim: &Claim, random: Randomness, callers_share: &[u8]) -> Option<(Vec<u8>, Confirmation)> {
    let (password, purpose, place) = (callers_share.len() == SHARE_BYTES).then(|| claim.parts())?;
    let (state, share) = Spake2::<Ed25519Group>::start_b_with_rng(&password, &purpose, &place, Drawn(random));
    let key = state.finish(callers_share).ok()?;
    Some(([&share[..], &confirmation(&key, "listener")].concat(), confirmation(&key, "caller")))
}
