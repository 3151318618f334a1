//! A share under loom, with a thread for each holder. A relaxed word stands for what else they share, such as the lane.

use super::*;
use crate::model::explore;
use loom::thread::JoinHandle;
use std::sync::atomic::Ordering::Relaxed;

const PROGRAM: Programs = Programs { since: 5, count: 1 };

fn create() -> (Share, Arc<AtomicU32>) {
    (Share::create(1).unwrap().next().unwrap(), Arc::new(AtomicU32::new(0)))
}

fn fork<T: 'static>(
    parent: &Share,
    lane: &Arc<AtomicU32>,
    run: impl FnOnce(&mut Share, &AtomicU32) -> T + 'static,
) -> JoinHandle<T> {
    parent.add_holder();
    let (mut child, lane) = (Share { page: parent.page.clone(), role: None, mailbox: None, ..*parent }, lane.clone());
    loom::thread::spawn(move || run(&mut child, &lane))
}

#[test]
fn a_guest_sees_any_lane_that_the_owner_has_attached() {
    let outcomes = explore(|| {
        let (mut owner, lane) = create();
        owner.note_use();
        let guest = fork(&owner, &lane, |guest, lane| {
            guest.note_use();
            lane.load(Relaxed) == 1
        });
        let stays_alone = owner.begin_attach().then(|| {
            lane.store(1, Relaxed);
            owner.end_attach()
        });
        assert_eq!(guest.join().unwrap(), stays_alone.is_some());
        stays_alone
    });
    assert_eq!(outcomes, [None, Some(false), Some(true)].into());
}

#[test]
fn an_attach_learns_what_a_guest_that_has_gone_has_done() {
    let outcomes = explore(|| {
        let (mut owner, lane) = create();
        owner.note_use();
        let guest = fork(&owner, &lane, |guest, _| {
            guest.note_use();
            guest.add_programs(PROGRAM);
            guest.pin(Reason::Stdio);
            guest.note_epoll_edit();
            guest.release();
        });
        let is_attaching = owner.begin_attach();
        let news = (owner.take_new_programs().is_some(), owner.pinned().is_some(), owner.has_epoll_edit());
        let has_gone = is_attaching && owner.end_attach() && news != (false, false, false);
        // One that is yet to come has done nothing.
        assert!(!has_gone || news == (true, true, true));
        guest.join().unwrap();
        has_gone
    });
    assert_eq!(outcomes, [false, true].into());
}

#[test]
fn a_count_of_programs_comes_with_their_age() {
    let outcomes = explore(|| {
        let (mut parent, lane) = create();
        let child = fork(&parent, &lane, |child, _| child.add_programs(PROGRAM));
        let since = parent.take_new_programs().map(|programs| programs.since);
        child.join().unwrap();
        since
    });
    assert_eq!(outcomes, [None, Some(PROGRAM.since)].into());
}

#[test]
fn a_new_owner_sees_the_lane_as_the_old_one_has_left_it() {
    let outcomes = explore(|| {
        let (mut owner, lane) = create();
        owner.note_use();
        let child = fork(&owner, &lane, |child, lane| {
            child.note_use();
            child.is_only_user().then(|| lane.load(Relaxed))
        });
        lane.store(1, Relaxed);
        owner.release();
        child.join().unwrap()
    });
    assert_eq!(outcomes, [None, Some(1)].into());
}

#[test]
fn one_holder_is_the_last_and_sees_what_the_other_has_done() {
    let outcomes = explore(|| {
        let (mut parent, lane) = create();
        let leave = |holder: &mut Share, lane: &AtomicU32| {
            lane.fetch_add(1, Relaxed);
            holder.release().then(|| lane.load(Relaxed))
        };
        let child = fork(&parent, &lane, leave);
        (leave(&mut parent, &lane), child.join().unwrap())
    });
    assert_eq!(outcomes, [(None, Some(2)), (Some(2), None)].into());
}

#[test]
fn a_socket_is_either_taken_or_rejoined() {
    let outcomes = explore(|| {
        let (parent, lane) = create();
        let child = fork(&parent, &lane, |child, lane| {
            lane.store(1, Relaxed);
            child.release();
            child.rejoin();
            child.is_counted
        });
        (parent.take_if_sole().then(|| lane.load(Relaxed)), child.join().unwrap())
    });
    assert_eq!(outcomes, [(None, true), (Some(1), false)].into());
}

#[test]
fn a_holder_that_shuts_its_mailbox_misses_no_segment() {
    let outcomes = explore(|| {
        let (owner, segment) = create();
        let child = fork(&owner, &segment, |child, segment| {
            child.shut_mailbox();
            child.is_posted().then(|| segment.load(Relaxed))
        });
        assert!(owner.claim_mailbox());
        segment.store(1, Relaxed);
        (owner.note_posted(), child.join().unwrap())
    });
    assert_eq!(outcomes, [(false, None), (true, Some(1))].into());
}
