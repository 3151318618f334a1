//! Explores every order of events between two real sessions.
//!
//! In each state the applications have seen exactly each other's bytes, or an error that TCP would have given too. Input
//! that they could know of stays readable. From each state, the steps in `INEVITABLE` must suffice to deliver the
//! remaining bytes. Only a lost link before a write past the hooks may leave a gap, and then a reset must follow.

mod world;

use super::channels::{ModelSocket, Queue};
use super::wire::{Control, Note, SIZE, StreamHeader};
use super::{Handshake, Role, Secrets, Sending, Session};
use foldhash::HashSet;
use foldhash::quality::FixedState;
use std::hash::{BuildHasher, Hash};
use sys::buffer::Sink;
use world::{End, INEVITABLE, Step, Step::*, World};

fn digest(value: &impl Hash) -> u64 {
    FixedState::default().hash_one(value)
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
    has_opened_run: bool,
}

impl Search<'_> {
    fn explore(&mut self, world: &World, own: u64, faults_left: u8) {
        if !self.seen.insert(own ^ u64::from(faults_left)) {
            return;
        }
        self.has_opened_run |= world.ends.iter().any(|end| end.session.is_promoted() && end.session.inbound.is_open());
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

/// Whether a state that looks stuck finishes once the timers have fired that such an end may depend on.
fn is_freed_by_timer(world: &World) -> bool {
    let mut world = world.clone();
    for side in [0, 1, 0, 1] {
        if world.needs_timer(side) {
            world.step(side, Request);
        }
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
    let mut search = Search { faults, seen: HashSet::default(), trail: Trail(Vec::new()), has_opened_run: false };
    search.explore(&world, digest(&world), count);
    assert!(search.has_opened_run);
    println!("{}: {} states", std::thread::current().name().unwrap_or_default(), search.seen.len());
}

/// The link is proven, and each side in `sides` has a run on it.
fn with_runs(sides: &[usize]) -> World {
    let mut world = World::new();
    settle(&mut world);
    assert!(world.ends.iter().all(|end| end.session.is_promoted()));
    for &side in sides {
        world.ends[side].goal += 1;
        settle(&mut world);
        assert_eq!(world.ends[side].session.sending(), Sending::OnLink);
    }
    world
}

const LOSSES: &[Step] = &[LinkFails, FindsPeerSilent, Killed, KilledInRecall, TcpResets];
const ENDS: &[Step] = &[Leave, Exec, Shutdown, Close];
const TIMERS: &[Step] = &[Recall, Request, StopsWaiting, OfferTimesOut];

#[test]
fn a_handshake_under_traffic_survives_any_one_event() {
    for goals in [[1, 0], [0, 1]] {
        explore(World::new(), goals, &[LOSSES, ENDS, &[TcpFills, OfferTimesOut, ReadsUnseen]].concat(), 1);
    }
}

#[test]
fn a_handshake_survives_both_ends_giving_up() {
    explore(World::new(), [1, 0], &[Exec, FindsPeerSilent, Close], 2);
}

#[test]
fn an_abandoned_handshake_does_not_confuse_the_next() {
    explore(World::new(), [1, 0], &[Leave, Relink], 2);
}

#[test]
fn a_run_survives_any_two_events() {
    explore(with_runs(&[0]), [2, 0], &[LOSSES, ENDS, TIMERS].concat(), 2);
}

#[test]
fn a_recall_survives_any_two_further_events() {
    for timer in [Recall, Request] {
        let mut world = with_runs(&[0]);
        world.ends[0].goal += 1;
        [(0, Send), (usize::from(timer == Request), timer)]
            .into_iter()
            .for_each(|(side, step)| world.step(side, step).unwrap());
        explore(world, [1, 0], &[LOSSES, ENDS, &[StopsWaiting]].concat(), 2);
    }
}

#[test]
fn runs_in_both_directions_survive_any_two_events() {
    explore(with_runs(&[0, 1]), [1, 1], &[LinkFails, FindsPeerSilent, Killed, Exec, Shutdown, Close], 2);
}

#[test]
fn one_run_follows_another_in_order() {
    explore(with_runs(&[0]), [3, 0], &[TIMERS, &[WindowShuts, TcpFills, LinkFails]].concat(), 2);
}

#[test]
fn an_unannounced_reader_gets_every_byte() {
    explore(with_runs(&[0]), [2, 0], &[ReadsUnseen, Recall, Request, Leave, Shutdown, Close], 3);
}

#[test]
fn an_unannounced_write_comes_after_the_run() {
    explore(with_runs(&[0]), [2, 0], &[WritesUnseen, Recall, Request, Leave, Shutdown, Close], 3);
}

#[test]
fn bytes_that_are_lost_before_an_unannounced_write_end_in_a_reset() {
    explore(with_runs(&[0]), [3, 0], &[WritesUnseen, Recall, Leave, LinkFails, FindsPeerSilent], 3);
    explore(with_runs(&[0]), [2, 0], &[WritesUnseen, Shutdown, Close, LinkFails, FindsPeerSilent], 3);
}

/// The reader, after it has met an unannounced write behind a run of one byte, asked for a recall, and had no answer.
fn reader_without_answer(steps: &[(usize, Step)]) -> End {
    let mut world = with_runs(&[0]);
    world.ends[0].goal += 2;
    let before = [(0, Send), (0, RdmaArrives), (0, WritesUnseen), (0, TcpArrives), (1, Request)];
    for &(side, step) in before.iter().chain(steps).chain(&[(1, Receive); 2]) {
        world.step(side, step).unwrap();
    }
    world.ends[1].clone()
}

#[test]
fn a_reader_goes_on_behind_a_run_of_unknown_length_unless_the_link_was_cut() {
    let stopped = reader_without_answer(&[(1, RdmaArrives), (1, FindsPeerSilent)]);
    let killed = reader_without_answer(&[(0, Killed), (1, HearsOfLoss)]);
    let cut = reader_without_answer(&[(1, FindsPeerSilent)]);
    assert_eq!([stopped.received, killed.received, cut.received], [3, 3, 2]);
    assert_eq!([stopped.outcome, killed.outcome, cut.outcome], [None, None, Some(Err(libc::ECONNRESET))]);
}

#[test]
fn a_demoted_connection_is_promoted_again() {
    explore(with_runs(&[0]), [2, 0], &[Leave, LinkFails, Relink], 2);
}

#[test]
fn headers_may_arrive_in_pieces() {
    for mut world in [World::new(), with_runs(&[0])] {
        world.ends.iter_mut().for_each(|end| end.tcp.splits = true);
        explore(world, [1, 0], &[LOSSES, ENDS].concat(), 1);
    }
}

#[test]
fn a_killed_writer_gives_an_end_of_file_only_if_its_link_was_idle() {
    for (is_idle, expected) in [(true, Ok(())), (false, Err(libc::ECONNRESET))] {
        let mut world = with_runs(&[0]);
        world.ends[0].goal += 1;
        settle(&mut world);
        if is_idle {
            world.step(1, Request).unwrap();
            settle(&mut world);
        }
        world.step(0, Killed).unwrap();
        world.step(0, TcpArrives).unwrap();
        settle(&mut world);
        assert_eq!(world.ends[1].outcome, Some(expected));
    }
}

#[test]
fn a_listener_with_a_traffic_class_has_the_dialler_call_again() {
    let (mut world, handshake) = (World::new(), Handshake::new(Role::Listener, Secrets::new([9; _], 7), 104));
    world.ends[1].session = Session::linked(Queue::default(), handshake, [0, 0]);
    settle(&mut world);
    assert_eq!(world.ends[0].session.requested_class, Some(104));
    assert!(world.ends.iter().all(|end| end.session.is_plain() && end.tcp.written == 0));
}

#[test]
fn a_third_party_makes_a_listener_neither_write_nor_strip_nor_trust() {
    let replayed = StreamHeader::Proof([1; _]).encode(&[8; _]);
    let greeting = Control::Greeting { key: [8; _], class: 0 };
    let scripts: [&[Control]; 4] = [&[], &[greeting], &[greeting; 1000], &[greeting, Control::Echo([9; _])]];
    for messages in scripts {
        let link = Queue {
            ring: messages.iter().flat_map(|message| message.encode()).collect(),
            notes: [Note::Offer(0), Note::Accept(1), Note::Leave(0), Note::Request].map(Note::encode).into(),
            ..Queue::default()
        };
        let mut session = Session::linked(link, Handshake::new(Role::Listener, Secrets::new([9; _], 7), 0), [0, 0]);
        let (mut tcp, mut bytes) = (ModelSocket::default(), [0; 2 * SIZE]);
        session.refresh(&mut tcp);
        session.note_call(&mut tcp, true);
        tcp.received = replayed.to_vec();
        session.refresh(&mut tcp);
        assert_eq!(session.receive(&mut tcp, &mut Sink::from_slice(&mut bytes)), Ok([SIZE, 0]));
        assert_eq!(bytes[..SIZE], replayed);
        assert!(!session.is_promoted() && tcp.flight.is_empty());
    }
}
