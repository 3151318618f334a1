#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = shared::fuzz::settings(&mut arbitrary::Unstructured::new(bytes));
});
