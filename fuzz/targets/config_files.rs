#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = shared::upstream::fuzz::config_files(&mut arbitrary::Unstructured::new(bytes));
});
