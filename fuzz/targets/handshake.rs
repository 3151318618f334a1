#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = rdma::promotion::fuzz::session(&mut arbitrary::Unstructured::new(bytes));
});
