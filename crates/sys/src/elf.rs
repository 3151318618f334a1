//! The loaded modules and their dynamic symbols.
//!
//! Unlike `dlsym`, this finds a given module's own definition, allocates nothing, and leaves `dlerror` alone.
#![allow(unsafe_code)]

use crate::Result;
use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Rela, Elf64_Sym, c_char, c_int, c_void, dl_phdr_info};
use once_cell::race::{OnceBox, OnceNonZeroUsize};
use rustix::mm::{MprotectFlags, mprotect};
use std::ffi::CStr;
use std::num::NonZeroUsize;
use std::ops::Range;

const DT_NEEDED: usize = 1;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_VERSYM: usize = 0x6fff_fff0;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const STT_FUNC: u8 = 2;
const STB_WEAK: u8 = 2;
const VERSYM_HIDDEN: u16 = 0x8000;

type Callback = unsafe extern "C" fn(*mut dl_phdr_info, usize, *mut c_void) -> c_int;
type Iterate = unsafe extern "C" fn(Option<Callback>, *mut c_void) -> c_int;

/// The program or a shared library. It must stay loaded for as long as this is used.
#[derive(Clone, Copy)]
pub struct Module<'a> {
    base: usize,
    path: &'a CStr,
    segments: &'a [Elf64_Phdr],
}

/// The first answer that `visit` gives, in the order of loading. No module is loaded or unloaded meanwhile.
pub fn find_in_modules<R>(visit: impl FnMut(Module) -> Option<R>) -> Option<R> {
    find_with(libc::dl_iterate_phdr, visit)
}

fn find_with<R>(iterate: Iterate, mut visit: impl FnMut(Module) -> Option<R>) -> Option<R> {
    type Visit<'a> = &'a mut dyn FnMut(Module) -> bool;
    unsafe extern "C" fn each(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader describes a live module, and `visit` is the closure below.
        unsafe {
            let segments = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            let path = if (*info).dlpi_name.is_null() { c"" } else { CStr::from_ptr((*info).dlpi_name) };
            (*visit.cast::<Visit>())(Module { base: (*info).dlpi_addr as usize, path, segments }).into()
        }
    }
    let mut answer = None;
    let mut visit: Visit = &mut |module| {
        answer = visit(module);
        answer.is_some()
    };
    // SAFETY: the closure outlives the call.
    unsafe { iterate(Some(each), (&raw mut visit).cast()) };
    answer
}

/// libc's own `dl_iterate_phdr`. That name leads to our hook, which must look the function up.
fn libcs_iterate() -> Option<Iterate> {
    static ADDRESS: OnceNonZeroUsize = OnceNonZeroUsize::new();
    // SAFETY: all-zero is a valid `Dl_info`. The constant is libc's, whose first segment has its headers.
    let find = || unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(libc::gnu_get_libc_version().cast(), &raw mut info);
        let header = info.dli_fbase.cast::<Elf64_Ehdr>().as_ref()?;
        let segments = info.dli_fbase.byte_add(header.e_phoff as usize).cast();
        let module =
            Module { base: 0, path: c"", segments: std::slice::from_raw_parts(segments, header.e_phnum.into()) };
        let base = info.dli_fbase.addr().wrapping_sub(module.range().start);
        NonZeroUsize::new(Module { base, ..module }.function(c"dl_iterate_phdr")?)
    };
    let address = ADDRESS.get_or_try_init(|| find().ok_or(())).ok()?;
    // SAFETY: that is the function's type.
    Some(unsafe { std::mem::transmute::<usize, Iterate>(address.get()) })
}

/// What `dlsym(RTLD_NEXT)` gives. The outer `None` means that only `dlsym` can tell.
///
/// At start-up this calls no hook, nor the program's allocator. Later the search ends at libc, since a module behind it
/// may be a plug-in that `dlsym` would pass over.
pub fn next_definition(name: &CStr, is_start_up: bool) -> Option<Option<usize>> {
    let iterate = if is_start_up { libcs_iterate()? } else { libc::dl_iterate_phdr };
    let (mut is_later, mut has_seen_libc) = (false, false);
    let found = find_with(iterate, |module| {
        let found = is_later.then(|| module.default_function(name)).flatten();
        let is_libc = module.contains(address_in_libc());
        has_seen_libc |= is_later && is_libc;
        is_later |= module.contains(next_definition as *const () as usize);
        (found.is_some() || is_libc && !is_start_up).then_some(found)
    })
    .flatten();
    (found.is_some() || is_start_up && has_seen_libc).then_some(found)
}

fn address_in_libc() -> usize {
    // SAFETY: it returns the address of a constant in libc, and is no function that anybody replaces.
    unsafe { libc::gnu_get_libc_version() }.addr()
}

pub fn page_size() -> usize {
    // SAFETY: has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Looked up once, since the loader's lock may be held for ever in a forked child. The module must never be unloaded.
fn lasting(cell: &'static OnceBox<Module<'static>>, code: usize) -> Module<'static> {
    *cell.get_or_init(|| {
        // SAFETY: the module is never unloaded.
        let keep = |module: Module| unsafe { std::mem::transmute::<Module, Module<'static>>(module) };
        let found = find_in_modules(|module| module.contains(code).then(|| keep(module)));
        Box::new(found.unwrap_or(Module { base: 0, path: c"", segments: &[] }))
    })
}

pub fn c_library() -> Module<'static> {
    static MODULE: OnceBox<Module> = OnceBox::new();
    lasting(&MODULE, address_in_libc())
}

/// Where glibc has its threads and its cancellation points, such as `read`. Before 2.34 that is a library of its own.
pub fn thread_library() -> Module<'static> {
    static MODULE: OnceBox<Module> = OnceBox::new();
    MODULE.get().copied().unwrap_or_else(|| {
        let in_libpthread =
            |module: Module| module.is_named(b"libpthread").then(|| module.function(c"pthread_join"))?;
        let code = c_library().function(c"pthread_join").or_else(|| find_in_modules(in_libpthread));
        lasting(&MODULE, code.unwrap_or(0))
    })
}

pub fn this_library() -> Module<'static> {
    static MODULE: OnceBox<Module> = OnceBox::new();
    lasting(&MODULE, this_library as *const () as usize)
}

impl<'a> Module<'a> {
    pub fn path(self) -> &'a [u8] {
        self.path.to_bytes()
    }

    /// Whether its file's name begins so.
    pub fn is_named(self, prefix: &[u8]) -> bool {
        self.path().rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(prefix))
    }

    fn range_of(self, segment: &Elf64_Phdr) -> Range<usize> {
        let start = self.base.wrapping_add(segment.p_vaddr as usize);
        start..start + segment.p_memsz as usize
    }

    fn loaded_segments(self) -> impl Iterator<Item = &'a Elf64_Phdr> {
        self.segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD)
    }

    /// The addresses from its first byte to its last.
    pub fn range(self) -> Range<usize> {
        let ranges = self.loaded_segments().map(|segment| self.range_of(segment));
        ranges.reduce(|first, last| first.start..last.end).unwrap_or(0..0)
    }

    pub fn contains(self, address: usize) -> bool {
        self.range().contains(&address)
    }

    /// The values of the dynamic section's entries with this tag.
    fn values(self, tag: usize) -> impl Iterator<Item = usize> {
        let section =
            self.segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC).map(|it| self.range_of(it));
        // SAFETY: the loader has mapped the section, which consists of pairs of words.
        let entries = section.unwrap_or(0..0).step_by(16).map(|at| unsafe { *(at as *const [usize; 2]) });
        entries.take_while(|entry| entry[0] != 0).filter(move |entry| entry[0] == tag).map(|entry| entry[1])
    }

    fn table<T>(self, tag: usize) -> Option<*mut T> {
        // The loader adds the base only where the section is writable.
        self.values(tag)
            .next()
            .map(|value| if self.contains(value) { value } else { self.base.wrapping_add(value) } as _)
    }

    fn string(self, offset: usize) -> Option<&'a CStr> {
        // SAFETY: the offsets come from the module's own tables.
        self.table::<c_char>(DT_STRTAB).map(|strings| unsafe { CStr::from_ptr(strings.add(offset)) })
    }

    /// Whether it was linked with a library whose name begins so.
    pub fn needs(self, prefix: &[u8]) -> bool {
        self.values(DT_NEEDED).filter_map(|offset| self.string(offset)).any(|name| name.to_bytes().starts_with(prefix))
    }

    /// Calls `visit` with the symbol of each version of a function that the module defines.
    fn for_each_version(self, name: &CStr, mut visit: impl FnMut(*mut Elf64_Sym)) {
        let Some(symbols) = self.table::<Elf64_Sym>(DT_SYMTAB) else { return };
        // SAFETY: the loader relies on the same tables, and each index comes from them.
        unsafe {
            let mut check = |index: usize| {
                let symbol = symbols.add(index);
                let is_function = (*symbol).st_shndx != 0 && (*symbol).st_info & 0xf == STT_FUNC;
                if is_function && self.string((*symbol).st_name as usize) == Some(name) {
                    visit(symbol);
                }
            };
            if let Some(table) = self.table::<u32>(DT_GNU_HASH) {
                let [buckets, first, filter_words] = [0, 1, 2].map(|index| *table.add(index) as usize);
                let hash =
                    name.to_bytes().iter().fold(5381u32, |sum, &byte| sum.wrapping_mul(33).wrapping_add(byte.into()));
                let heads = table.add(4 + 2 * filter_words);
                let mut index = (hash as usize).checked_rem(buckets).map_or(0, |bucket| *heads.add(bucket) as usize);
                while index != 0 {
                    check(index);
                    index = if *heads.add(buckets + index - first) & 1 == 0 { index + 1 } else { 0 };
                }
            } else if let Some(table) = self.table::<u32>(DT_HASH) {
                (1..*table.add(1) as usize).for_each(check);
            }
        }
    }

    /// The address of a function that the module defines, in any version.
    pub fn function(self, name: &CStr) -> Option<usize> {
        let mut found = None;
        self.for_each_version(name, |symbol| {
            // SAFETY: the symbol is in the module's table.
            found = Some(self.base.wrapping_add(unsafe { (*symbol).st_value } as usize))
        });
        found
    }

    /// The same in the version that a new program would get.
    fn default_function(self, name: &CStr) -> Option<usize> {
        let (symbols, versions, mut found) = (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table::<u16>(DT_VERSYM), None);
        // SAFETY: the symbol is in the module's table, and the table of versions has an entry for each.
        self.for_each_version(name, |symbol| unsafe {
            if versions.is_none_or(|versions| *versions.offset(symbol.offset_from(symbols)) & VERSYM_HIDDEN == 0) {
                found = Some(self.base.wrapping_add((*symbol).st_value as usize));
            }
        });
        found
    }

    /// Stores a word in the module, even where that is read-only.
    ///
    /// # Safety
    /// Whoever reads the word must be able to take either value. No other thread may be in this function.
    unsafe fn patch(self, word: *mut u64, value: u64) -> Result<()> {
        let Some(segment) = self.loaded_segments().find(|it| self.range_of(it).contains(&word.addr())) else {
            return Ok(());
        };
        let page_of = |address: usize| address & !(page_size() - 1);
        // The loader protects the whole pages of this range once it has relocated them.
        let relocated = self.segments.iter().filter(|it| it.p_type == libc::PT_GNU_RELRO).map(|it| self.range_of(it));
        let is_sealed = { relocated }.any(|range| (page_of(range.start)..page_of(range.end)).contains(&word.addr()));
        let mut usual = MprotectFlags::READ;
        usual.set(MprotectFlags::WRITE, segment.p_flags & libc::PF_W != 0 && !is_sealed);
        usual.set(MprotectFlags::EXEC, segment.p_flags & libc::PF_X != 0);
        let page = word.map_addr(page_of).cast();
        // SAFETY: the page keeps all its permissions, and a reader sees either value whole.
        unsafe {
            mprotect(page, 1, usual | MprotectFlags::WRITE)?;
            word.write_volatile(value);
            mprotect(page, 1, usual)
        }
    }

    /// Makes later look-ups of a function in this module yield `replacement`. The module's own calls stay as they are.
    ///
    /// # Safety
    /// `replacement` must do what the function does, for ever. No other thread may be changing the module.
    pub unsafe fn redirect(self, name: &CStr, replacement: usize) -> Result<()> {
        let (mut outcome, value) = (Ok(()), replacement.wrapping_sub(self.base) as u64);
        // SAFETY: the symbol is in the module's table, and the caller vouches for the rest.
        self.for_each_version(name, |symbol| outcome = unsafe { self.patch(&raw mut (*symbol).st_value, value) });
        outcome
    }

    /// Makes later look-ups of a function pass over this module.
    ///
    /// # Safety
    /// No other thread may be changing the module.
    pub unsafe fn withdraw(self, name: &CStr) -> Result<()> {
        // SAFETY: the loader ignores a symbol whose value is zero.
        unsafe { self.redirect(name, self.base) }
    }

    /// The name of each weak reference that takes an address, and the word in which the loader puts that.
    fn weak_references(self) -> impl Iterator<Item = (&'a CStr, *mut u64)> {
        let tables = self.table::<Elf64_Sym>(DT_SYMTAB).zip(self.table::<Elf64_Rela>(DT_RELA));
        let value = |tag| self.values(tag).next().unwrap_or(0);
        // The relative relocations come first. They are most of the table, and have no symbol.
        (value(DT_RELACOUNT)..value(DT_RELASZ) / size_of::<Elf64_Rela>()).filter_map(move |index| {
            let (symbols, table) = tables?;
            // SAFETY: the loader follows the same entries.
            let relocation = unsafe { table.add(index).read() };
            // SAFETY: likewise.
            let symbol = unsafe { symbols.add((relocation.r_info >> 32) as usize).read() };
            if symbol.st_info >> 4 != STB_WEAK || symbol.st_shndx != 0 {
                return None;
            }
            Some((self.string(symbol.st_name as usize)?, self.base.wrapping_add(relocation.r_offset as usize) as _))
        })
    }

    /// The names that the module may test for null.
    pub fn weak_names(self) -> impl Iterator<Item = &'a CStr> {
        self.weak_references().map(|(name, _)| name)
    }

    /// Sets to null each of the module's weak references that the loader has bound to an address that `is_meant` accepts.
    ///
    /// # Safety
    /// The loader must have finished relocating the module. Its code must not have tested such a reference yet.
    pub unsafe fn unbind_weak_references(self, is_meant: impl Fn(usize) -> bool) -> Result<()> {
        // SAFETY: the loader has stored the word, and the caller vouches for the rest.
        self.weak_references().try_for_each(|(_, word)| unsafe {
            if word.is_aligned() && is_meant(word.read() as usize) { self.patch(word, 0) } else { Ok(()) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_found_in_the_module_that_defines_it() {
        assert_eq!(c_library().function(c"getppid"), Some(libc::getppid as *const () as usize));
        assert_eq!(c_library().function(c"no_such_function"), None);
        assert_eq!(this_library().function(c"getppid"), None);
        for is_start_up in [true, false] {
            let spawn = libc::posix_spawn as *const () as usize;
            assert_eq!(next_definition(c"posix_spawn", is_start_up), Some(Some(spawn)));
            assert_eq!(next_definition(c"no_such_function", is_start_up), is_start_up.then_some(None));
        }
        assert!(this_library().needs(b"libc.so") && !c_library().needs(b"libc.so"));
    }
}
