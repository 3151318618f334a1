#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = rdma::promotion::fuzz::private_data(&mut arbitrary::Unstructured::new(bytes));
});
