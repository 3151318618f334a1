//! What a process has done since it began, with the connections that have closed.

use super::connection::Bytes;
use super::record;
use super::segment::Segment;
use shared::statistics::ProcessorTotals;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub struct Totals {
    pub is_switched_off: bool,
    pub bytes: Bytes,
    /// To shared memory, and to RDMA.
    pub promotions: [u64; 2],
    /// By the reason's code.
    pub demotions: BTreeMap<&'static str, u64>,
    pub recalls: u64,
    pub spin: Duration,
}

/// `None` if the process publishes none. Each word that is summed only grows, so no total ever falls.
pub fn read(segments: &[Segment]) -> Option<Totals> {
    let header = segments.iter().find(|segment| segment.is_first())?.header();
    let sum = |word: &dyn Fn(&ProcessorTotals) -> &AtomicU64| {
        header.processors.iter().fold(0u64, |sum, totals| sum.wrapping_add(word(totals).load(Relaxed)))
    };
    let shm = segments.iter().filter(|segment| segment.is_own).flat_map(record::lasting_shm_bytes);
    let shm = shm.fold([0u64; 2], |sum, bytes| [0, 1].map(|way| sum[way].wrapping_add(bytes[way])));
    let mut demotions = BTreeMap::new();
    for (number, count) in header.demotion_reasons.iter().zip(&header.demotions) {
        if let count @ 1.. = count.load(Relaxed) {
            let code = record::reason(number.load(Relaxed)).map_or("unknown", |reason| reason.code());
            demotions.entry(code).and_modify(|sum: &mut u64| *sum = sum.wrapping_add(count)).or_insert(count);
        }
    }
    Some(Totals {
        is_switched_off: header.switch.load(Relaxed) != 0,
        bytes: Bytes([[0, 1].map(|way| sum(&|it| &it.tcp[way])), shm, [0, 1].map(|way| sum(&|it| &it.rdma[way]))]),
        promotions: [&header.shm_promotions, &header.rdma_promotions].map(|count| count.load(Relaxed)),
        demotions,
        recalls: sum(&|it| &it.recalls),
        spin: Duration::from_nanos(sum(&|it| &it.spin_ns)),
    })
}
