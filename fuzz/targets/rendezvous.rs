#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = shm::fuzz::rendezvous(&mut arbitrary::Unstructured::new(bytes));
});
