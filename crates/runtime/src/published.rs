//! The process's header of statistics: its totals, and the switch that `rsrs off` and `rsrs on` set.
#![allow(unsafe_code)]

use crate::thread;
use shared::reason::Reason;
use shared::statistics::{Header, ProcessorTotals};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::time::Duration;

// SAFETY: it consists of atomics, for which all-zero bytes are valid.
static UNPUBLISHED: Header = unsafe { std::mem::zeroed() };
static HEADER: AtomicPtr<Header> = AtomicPtr::new((&raw const UNPUBLISHED).cast_mut());

pub fn set_header(header: &'static Header) {
    HEADER.store(std::ptr::from_ref(header).cast_mut(), Release);
}

#[inline(always)]
fn header() -> &'static Header {
    // SAFETY: the pointer always comes from a `&'static Header`.
    unsafe { &*HEADER.load(Acquire) }
}

/// A shared futex, which the tool wakes when it has changed it.
#[inline(always)]
pub fn switch() -> &'static AtomicU32 {
    &header().switch
}

/// Whether an operator wants every connection on TCP.
#[inline(always)]
pub fn is_switched_off() -> bool {
    switch().load(Relaxed) != 0
}

#[inline]
fn own_totals() -> &'static ProcessorTotals {
    let all = &header().processors;
    &all[thread::current_cpu() as usize % all.len()]
}

/// `direction` is 0 for bytes sent, and 1 for bytes received.
#[inline]
pub fn count_tcp(direction: usize, bytes: u64) {
    own_totals().tcp[direction].fetch_add(bytes, Relaxed);
}

#[inline]
pub fn count_rdma(direction: usize, bytes: u64) {
    own_totals().rdma[direction].fetch_add(bytes, Relaxed);
}

#[inline]
pub fn count_spin(time: Duration) {
    own_totals().spin_ns.fetch_add(time.as_nanos() as u64, Relaxed);
}

pub fn count_recall() {
    own_totals().recalls.fetch_add(1, Relaxed);
}

pub fn count_promotion_to_shm() {
    header().shm_promotions.fetch_add(1, Relaxed);
}

pub fn count_promotion_to_rdma() {
    header().rdma_promotions.fetch_add(1, Relaxed);
}

pub fn count_demotion(reason: Reason) {
    let header = header();
    header.demotion_reasons[reason as usize].store(reason.number(), Relaxed);
    header.demotions[reason as usize].fetch_add(1, Relaxed);
}
