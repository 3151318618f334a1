//! The loaded modules and their dynamic symbols.
//!
//! Unlike `dlsym`, this finds a given module's own definition, allocates nothing, and leaves `dlerror` alone.
#![allow(unsafe_code)]

use crate::Result;
use libc::{Elf64_Phdr, Elf64_Sym, c_char, c_int, c_void, dl_phdr_info};
use once_cell::race::OnceBox;
use rustix::mm::{MprotectFlags, mprotect};
use std::ffi::CStr;
use std::ops::Range;

const DT_NEEDED: usize = 1;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const STT_FUNC: u8 = 2;

/// The program or a shared library. It must stay loaded for as long as this is used.
#[derive(Clone, Copy)]
pub struct Module<'a> {
    base: usize,
    path: &'a CStr,
    segments: &'a [Elf64_Phdr],
}

/// The first answer that `visit` gives, in the order of loading. No module is loaded or unloaded meanwhile.
pub fn find_in_modules<R>(mut visit: impl FnMut(Module) -> Option<R>) -> Option<R> {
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
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
    answer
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
    // SAFETY: it returns the address of a constant in libc, and is no function that anybody replaces.
    lasting(&MODULE, unsafe { libc::gnu_get_libc_version() }.addr())
}

pub fn this_library() -> Module<'static> {
    static MODULE: OnceBox<Module> = OnceBox::new();
    lasting(&MODULE, this_library as *const () as usize)
}

impl<'a> Module<'a> {
    pub fn path(self) -> &'a [u8] {
        self.path.to_bytes()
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

    /// Makes later look-ups of a function in this module yield `replacement`. The module's own calls stay as they are.
    ///
    /// # Safety
    /// `replacement` must do what the function does, for ever. No other thread may be in this function.
    pub unsafe fn redirect(self, name: &CStr, replacement: usize) -> Result<()> {
        let mut outcome = Ok(());
        self.for_each_version(name, |symbol| {
            // SAFETY: the symbol is in the module's table.
            let value = unsafe { &raw mut (*symbol).st_value };
            let Some(segment) = self.loaded_segments().find(|it| self.range_of(it).contains(&value.addr())) else {
                return;
            };
            let mut usual = MprotectFlags::READ;
            usual.set(MprotectFlags::WRITE, segment.p_flags & libc::PF_W != 0);
            usual.set(MprotectFlags::EXEC, segment.p_flags & libc::PF_X != 0);
            let page = value.map_addr(|address| address & !(page_size() - 1)).cast();
            // SAFETY: the page keeps all its permissions, and a reader sees either address whole.
            outcome = unsafe {
                mprotect(page, 1, usual | MprotectFlags::WRITE).and_then(|()| {
                    value.write_volatile(replacement.wrapping_sub(self.base) as u64);
                    mprotect(page, 1, usual)
                })
            };
        });
        outcome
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
        assert!(this_library().needs(b"libc.so") && !c_library().needs(b"libc.so"));
    }
}
