//! Leaves an r* call to another library that has an unrelated function of the same name.
//!
//! Our r* calls have no symbol version, and a preloaded library comes first, so the loader binds every `rsend` to us. Each
//! therefore jumps through a pointer, which its first call sets to what the loader would have chosen without us. Only
//! librdmacm's are ours to replace.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use sys::elf::{self, Module, find_in_modules};
use sys::process;

/// The exported symbol jumps to the first field, with this record's address in a scratch register.
#[repr(C)]
pub struct Dispatch {
    target: AtomicPtr<c_void>,
    ours: AtomicPtr<c_void>,
    name: &'static [u8],
}

/// Those whose target is set.
static SETTLED: [AtomicPtr<Dispatch>; 64] = [const { AtomicPtr::new(ptr::null_mut()) }; _];
/// How many modules came with the program. They are in the global scope, whereas a later one may not be.
static FIRST_MODULES: AtomicUsize = AtomicUsize::new(usize::MAX);

pub fn count_first_modules() {
    let mut count = 0;
    find_in_modules(|_| {
        count += 1;
        None::<()>
    });
    FIRST_MODULES.store(count, Relaxed);
}

/// Comes before a module is loaded, which may bring a namesake.
pub fn unsettle() {
    // SAFETY: the records are statics.
    for dispatch in SETTLED.iter().map_while(|place| unsafe { place.load(Acquire).as_ref() }) {
        dispatch.target.store(choose_and_jump as *mut c_void, Relaxed);
    }
}

fn has_rsockets(module: Module) -> bool {
    module.function(c"rdma_create_id").or_else(|| module.function(c"rsrs_socket_info")).is_some()
}

impl Dispatch {
    /// `name` ends with a NUL.
    pub const fn new(name: &'static str, ours: *const ()) -> Self {
        Self { target: AtomicPtr::new(choose_and_jump as _), ours: AtomicPtr::new(ours as _), name: name.as_bytes() }
    }

    fn settle(&'static self, target: usize) -> usize {
        let own = ptr::from_ref(self).cast_mut();
        let lists = |place: &AtomicPtr<Self>| {
            place.compare_exchange(ptr::null_mut(), own, AcqRel, Acquire).err().is_none_or(|it| it == own)
        };
        if SETTLED.iter().any(lists) {
            self.target.store(target as *mut c_void, Relaxed);
        }
        target
    }

    /// The first definition in a module that was loaded after ours, and that `fits`. That also gets whether the module came
    /// with the program.
    fn later_definition(&self, fits: impl Fn(Module, bool) -> bool) -> Option<usize> {
        let (name, mut index, mut is_later) = (CStr::from_bytes_with_nul(self.name).ok()?, 0, false);
        find_in_modules(|module| {
            let found = is_later.then(|| module.function(name)).flatten();
            index += 1;
            is_later |= module.range() == elf::this_library().range();
            found.filter(|_| fits(module, index <= FIRST_MODULES.load(Relaxed)))
        })
    }
}

extern "C" fn choose(dispatch: &'static Dispatch, caller: usize) -> usize {
    let ours = dispatch.ours.load(Relaxed).addr();
    let (global, namesake) =
        (dispatch.later_definition(|_, is_first| is_first), dispatch.later_definition(|it, _| !has_rsockets(it)));
    let Some(namesake) = namesake.filter(|&it| process::is_preloaded() && global.is_none_or(|global| global == it))
    else {
        return dispatch.settle(ours);
    };
    if global.is_some() && find_in_modules(|module| module.needs(b"librsrs.so").then_some(())).is_none() {
        return dispatch.settle(namesake);
    }
    // The choice depends on the caller: a plug-in sees its own definitions, and then those of the libraries that it needs.
    let for_module = |module: Module| {
        let is_needed =
            |other: Module| other.path().rsplit(|&byte| byte == b'/').next().is_some_and(|it| module.needs(it));
        let own = || dispatch.later_definition(|it, _| it.contains(caller) && !has_rsockets(it));
        match global.filter(|_| !module.needs(b"librsrs.so")).or_else(own) {
            Some(address) => address,
            None if module.needs(b"librsrs.so") || module.needs(b"librdmacm.so") || has_rsockets(module) => ours,
            None => dispatch.later_definition(|it, _| is_needed(it)).unwrap_or(namesake),
        }
    };
    find_in_modules(|module| module.contains(caller).then(|| for_module(module))).unwrap_or(namesake)
}

forwarding!(@as choose_and_jump => choose, "mov rdi, r11; mov rsi, [rsp + 184]", "mov x0, x16; mov x1, x30");
