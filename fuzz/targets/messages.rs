#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = rdma::fuzz::messages(&mut arbitrary::Unstructured::new(bytes));
});
