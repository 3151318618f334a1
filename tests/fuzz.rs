//! Gives seeded random bytes to everything that reads a peer's or a user's input. None of it may panic.
//!
//! The `fuzz` folder hands the same functions to libFuzzer.

use arbitrary::Unstructured;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// Favours small values, since valid lengths, counts and versions are mostly small.
fn bytes() -> impl Strategy<Value = Vec<u8>> {
    (0..600usize).prop_perturb(|len, mut random| {
        let mut bytes = vec![0; 2 * len];
        random.fill_bytes(&mut bytes);
        bytes.chunks(2).map(|pair| [pair[0], pair[0] % 8, 0xff][usize::from(pair[1] % 3)]).collect()
    })
}

macro_rules! targets {
    ($($name:ident => $harness:path,)*) => {
        proptest! {
            #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
            $(#[test]
            fn $name(bytes in bytes()) {
                let _ = $harness(&mut Unstructured::new(&bytes));
            })*
        }
    };
}

targets! {
    ring => shm::fuzz::ring,
    rendezvous => shm::fuzz::rendezvous,
    private_data => rdma::promotion::fuzz::private_data,
    handshake => rdma::promotion::fuzz::session,
    messages => rdma::fuzz::messages,
    datagrams => rdma::fuzz::datagrams,
    settings => shared::fuzz::settings,
    rules => shared::fuzz::rules,
    config_files => shared::upstream::fuzz::config_files,
}
