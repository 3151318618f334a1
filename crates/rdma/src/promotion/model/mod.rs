//! Explores every order of events between two real sessions.
//!
//! In each state the applications have seen exactly each other's bytes, or an error that TCP would have given too. From
//! each state, the steps in `INEVITABLE` must suffice to deliver the remaining bytes.

mod world;

use super::channels::{ModelSocket, Queue};
use super::wire::{Control, FrameHeader};
use super::{Handshake, Link, NextInput, Role, Secrets, Session};
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use world::{INEVITABLE, Step, Step::*, World};

fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The steps taken so far. They are printed if an assertion fails.
struct Trail(Vec<(usize, Step)>);

impl Drop for Trail {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("after {:?}", self.0);
        }
    }
}

struct Search<'a> {
    faults: &'a [Step],
    seen: HashSet<u64>,
    trail: Trail,
    has_used_rdma: bool,
}

impl Search<'_> {
    fn explore(&mut self, world: &World, own: u64, faults_left: u8) {
        if !self.seen.insert(own ^ u64::from(faults_left)) {
            return;
        }
        self.has_used_rdma |= world.has_used_rdma;
        let faults = if faults_left == 0 { &[] } else { self.faults };
        let mut can_go_on = false;
        // A step that is not possible leaves the copy of the world unchanged, so the next step reuses it.
        let mut copy = None;
        for (side, &step) in (0..2).flat_map(|side| INEVITABLE.iter().chain(faults).map(move |step| (side, step))) {
            let (mut next, is_fault) = (copy.take().unwrap_or_else(|| world.clone()), !INEVITABLE.contains(&step));
            self.trail.0.push((side, step));
            match next.step(side, step).map(|()| digest(&next)).filter(|&next| next != own) {
                Some(digest) => {
                    can_go_on |= !is_fault;
                    self.explore(&next, digest, faults_left - u8::from(is_fault));
                }
                None => copy = Some(next),
            }
            self.trail.0.pop();
        }
        assert!(can_go_on || world.is_settled() || is_freed_by_timer(world), "stuck: {world:#?}");
    }
}

/// Whether a state that looks stuck finishes once the timer has repeated the handshake's offer.
fn is_freed_by_timer(world: &World) -> bool {
    let mut world = world.clone();
    for _ in 0..4 {
        (0..2).for_each(|side| world.step(side, OfferTimesOut).unwrap_or(()));
        settle(&mut world);
    }
    world.is_settled()
}

fn settle(world: &mut World) {
    let mut before = 0;
    while std::mem::replace(&mut before, digest(world)) != before {
        for (side, &step) in (0..2).flat_map(|side| INEVITABLE.iter().map(move |step| (side, step))) {
            world.step(side, step);
        }
    }
}

fn explore(mut world: World, goals: [u8; 2], faults: &[Step], count: u8) {
    world.ends.iter_mut().zip(goals).for_each(|(end, goal)| end.goal += goal);
    let mut search = Search { faults, seen: HashSet::new(), trail: Trail(Vec::new()), has_used_rdma: false };
    search.explore(&world, digest(&world), count);
    assert!(search.has_used_rdma);
    println!("{} states", search.seen.len());
}

fn promoted() -> World {
    let mut world = World::new();
    settle(&mut world);
    assert!(world.ends.iter().all(|end| end.session.is_promoted()));
    world
}

const ENDS: &[Step] = &[Leave, LinkFails, Shutdown, Close, Killed, TcpResets];

#[test]
fn a_handshake_under_traffic_survives_any_one_event() {
    for goals in [[2, 0], [0, 2], [1, 1]] {
        explore(World::new(), goals, &[ENDS, &[TcpFills, OfferTimesOut]].concat(), 1);
    }
}

#[test]
fn a_handshake_survives_both_ends_giving_up() {
    explore(World::new(), [1, 1], &[Leave, LinkFails, Close], 2);
}

#[test]
fn an_abandoned_handshake_does_not_confuse_the_next() {
    for goals in [[1, 0], [0, 1]] {
        explore(World::new(), goals, &[Leave, Relink], 2);
    }
}

#[test]
fn a_promoted_connection_survives_any_two_events() {
    explore(promoted(), [2, 0], &[ENDS, &[Stalls, WindowShuts, TcpFills]].concat(), 2);
    explore(promoted(), [1, 1], ENDS, 2);
}

#[test]
fn overflow_and_return_keep_the_order() {
    explore(promoted(), [3, 0], &[WindowShuts, Stalls, Leave], 2);
}

#[test]
fn a_reader_that_skips_its_look_at_tcp_keeps_the_order() {
    let mut world = promoted();
    world.ends.iter_mut().for_each(|end| end.tcp.is_unwatched = true);
    explore(world, [3, 0], &[WindowShuts, Stalls, Exercise, Leave, Killed], 2);
}

#[test]
fn a_listener_with_a_traffic_class_has_the_dialler_call_again() {
    let mut world = World::new();
    world.ends[1].session.attach(
        Queue::default(),
        Handshake::new(Role::Listener, Secrets::new([9; _], 7), 104),
        [0, 0],
    );
    settle(&mut world);
    assert_eq!(world.ends[0].session.requested_class, Some(104));
    assert!(world.ends.iter().all(|end| end.session.is_plain() && end.tcp.written == 0));
}

/// A world in which both sides have sent on the link, and side 1 has then taken `steps`. Side 0 has received their
/// effects on TCP, but none on the link.
fn with_lagging_link(steps: &[Step]) -> World {
    let mut world = promoted();
    world.ends.iter_mut().for_each(|end| end.goal += 1);
    settle(&mut world);
    world.ends[1].goal += 1;
    for &step in [&[Send], steps, &[TcpArrives; 6]].concat().iter() {
        world.step(1, step).unwrap();
    }
    assert!(world.ends[0].session.sends_fast() && world.ends[0].tcp.has_fin);
    world
}

#[test]
fn a_send_after_the_peers_close_reaches_its_kernel_although_the_link_lags() {
    for steps in [&[Close][..], &[Shutdown, Close]] {
        let mut world = with_lagging_link(steps);
        (0..2).for_each(|_| world.step(0, Receive).unwrap());
        assert!(world.ends[0].tcp.flight.is_empty());
        world.ends[0].goal += 1;
        world.step(0, Send).unwrap();
        assert!(!world.ends[0].tcp.flight.is_empty());
    }
}

#[test]
fn no_header_provokes_a_closed_peers_kernel_although_the_link_lags() {
    for (step, reads) in [Leave, Shutdown, Close].into_iter().flat_map(|step| [(step, 0), (step, 1)]) {
        let mut world = with_lagging_link(&[Close]);
        (0..reads).for_each(|_| world.step(0, Receive).unwrap());
        world.step(0, step).unwrap();
        assert!(world.ends[0].tcp.flight.is_empty(), "{step:?} after {reads} reads");
    }
}

#[test]
fn a_demoted_connection_is_promoted_again() {
    explore(promoted(), [2, 0], &[Leave, Relink], 3);
}

#[test]
fn headers_may_arrive_in_pieces() {
    let mut world = World::new();
    world.ends.iter_mut().for_each(|end| end.tcp.splits = true);
    explore(world, [2, 0], ENDS, 1);
}

/// A listener that a third party has dialled and sent `messages`, while the real TCP peer sends `stream`.
fn deceived_listener(messages: &[Control], stream: &[u8]) -> (Session<Queue>, ModelSocket) {
    let (mut session, mut tcp) = (Session::new(), ModelSocket { received: stream.to_vec(), ..ModelSocket::default() });
    let link = Queue { ring: messages.iter().flat_map(|message| message.encode()).collect(), ..Queue::default() };
    session.attach(link, Handshake::new(Role::Listener, Secrets::new([9; _], 7), 0), [0, 0]);
    session.refresh(&mut tcp);
    (session, tcp)
}

#[test]
fn a_third_party_makes_a_listener_neither_write_nor_strip_nor_trust() {
    let replayed = FrameHeader::Proof([1; _]).encode(&[8; _]);
    let offer = Control::Offer { offset: 0, class: 0 };
    let scripts: [&[Control]; 4] = [&[], &[offer], &[offer, Control::Agree([8; _])], &[offer, Control::Echo([9; _])]];
    for messages in scripts {
        let (mut session, tcp) = deceived_listener(messages, &replayed);
        assert!(!session.is_promoted() && tcp.flight.is_empty());
        assert_eq!(tcp.received, replayed);
        assert!(session.link().is_none_or(|link| link.health().undelivered <= replayed.len()));
    }
}

#[test]
fn floods_of_offers_or_of_empty_headers_end_the_call() {
    let (mut session, _) = deceived_listener(&[Control::Offer { offset: 0, class: 0 }; 1000], &[]);
    assert!(session.link().is_none());

    let [_, mut end] = promoted().ends;
    let key = World::secrets(1, 1).key;
    end.tcp.received = FrameHeader::Slow(0).encode(&key).repeat(1000);
    assert_eq!(end.session.next(&mut end.tcp), NextInput::Reset);
    assert!(!end.tcp.received.is_empty());
}
