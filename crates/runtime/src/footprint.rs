//! Keeps the library's memory from counting against `RLIMIT_MEMLOCK`, in a program that calls `mlockall`.

use crate::{background, heap, pages};
use std::ops::Range;
use sys::{elf, memlock, sysv};

/// All of our larger mappings, in whole pages and in order.
fn ours(mappings: &[(Range<usize>, String)]) -> Vec<Range<usize>> {
    let is_statistics = |name: &str| {
        let key = name.strip_prefix("/SYSV").and_then(|rest| libc::c_int::from_str_radix(rest.get(..8)?, 16).ok());
        key.is_some_and(|key| sysv::KEYS.contains(&key))
    };
    let named = mappings.iter().filter(|(_, name)| name.starts_with("/memfd:rsrs ") || is_statistics(name));
    let reserve = {
        let _heap = heap::lock();
        pages::reserve()
    };
    let (page, unnamed) = (elf::page_size(), [elf::this_library().range(), reserve, background::last_stack()]);
    let whole_pages = |range: Range<usize>| range.start.next_multiple_of(page)..range.end / page * page;
    let mut ranges: Vec<_> = named.map(|(range, _)| range.clone()).chain(unnamed.map(whole_pages)).collect();
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges
}

pub fn unlock_ours() {
    ours(&memlock::mappings().unwrap_or_default()).into_iter().for_each(memlock::unlock);
}

/// `mlockall(MCL_CURRENT)` for the program's own mappings. Returns false, and locks none, if they exceed `limit`.
pub fn lock_programs(limit: usize, is_on_fault: bool) -> bool {
    let Ok(mappings) = memlock::mappings() else { return false };
    let (ours, mut programs) = (ours(&mappings), Vec::new());
    // The kernel joins neighbouring mappings, so one line can cover both.
    for (Range { mut start, end }, _) in mappings.into_iter().filter(|(_, name)| name != "[vsyscall]") {
        for gap in &ours {
            if gap.start < end && gap.end > start {
                programs.push(start..gap.start);
                start = gap.end;
            }
        }
        programs.push(start..end);
    }
    programs.retain(|range| !range.is_empty());
    let fits = programs.iter().map(Range::len).sum::<usize>() <= limit;
    programs.into_iter().filter(|_| fits).for_each(|range| memlock::lock(range, is_on_fault));
    fits
}
