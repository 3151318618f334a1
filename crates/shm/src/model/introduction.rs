//! The end of a rendezvous. What the creator says in the introduction is ordered by the message that carries the segment,
//! but the peer's answer only by the attachment.

use super::*;
use std::sync::atomic::Ordering::Relaxed;

#[test]
fn an_offer_is_attached_or_withdrawn_and_the_answer_comes_with_it() {
    let outcomes = explore(|| {
        let (creator, peer) = Segment::offered_pair().unwrap();
        let attaching = loom::thread::spawn(move || {
            peer.introduction().chosen_bells.store(7, Relaxed);
            peer.attach().is_ok()
        });
        let is_kept = creator.is_attached() || !creator.withdraw();
        if is_kept {
            assert_eq!(creator.introduction().chosen_bells.load(Relaxed), 7);
        }
        assert_eq!(attaching.join().unwrap(), is_kept);
        is_kept
    });
    assert_eq!(outcomes, [false, true].into());
}
