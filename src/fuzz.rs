//! Everything that reads a peer's or a user's input, as functions that must not panic on any bytes.
//!
//! The `fuzz` folder hands them to libFuzzer, and the tests below to a seeded generator.

use arbitrary::{Result, Unstructured};

macro_rules! targets {
    ($($name:ident => $harness:path,)*) => {
        $(pub fn $name(bytes: &[u8]) {
            let _ = $harness(&mut Unstructured::new(bytes));
        })*

        #[cfg(test)]
        mod tests {
            use proptest::prelude::*;
            use proptest::test_runner::{Config, RngSeed};

            /// Lengths, counts and versions are mostly small.
            fn bytes() -> impl Strategy<Value = Vec<u8>> {
                (0..600usize).prop_perturb(|len, mut random| {
                    let mut bytes = vec![0; 2 * len];
                    random.fill_bytes(&mut bytes);
                    bytes.chunks(2).map(|pair| [pair[0], pair[0] % 8, 0xff][usize::from(pair[1] % 3)]).collect()
                })
            }

            proptest! {
                #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
                $(#[test]
                fn $name(bytes in bytes()) {
                    super::$name(&bytes);
                })*
            }
        }
    };
}

targets! {
    ring => crate::shm::fuzz::ring,
    private_data => crate::rdma::promotion::fuzz::private_data,
    handshake => crate::rdma::promotion::fuzz::session,
    messages => crate::rdma::fuzz::messages,
    datagrams => crate::rdma::fuzz::datagrams,
    settings => crate::sys::fuzz::settings,
    rules => crate::sys::fuzz::rules,
    config_files => crate::sys::upstream::fuzz::config_files,
}

/// A valid value, with perhaps one byte changed.
pub(crate) fn nearly<const N: usize>(input: &mut Unstructured, mut bytes: [u8; N]) -> Result<[u8; N]> {
    if input.ratio(1, 4)? {
        bytes[input.choose_index(N)?] = input.arbitrary()?;
    }
    Ok(bytes)
}

/// Known words, and any bytes between them.
pub(crate) fn text(input: &mut Unstructured, words: &[&str]) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for _ in 0..input.int_in_range(0..=24)? {
        match input.ratio(1, 5)? {
            true => text.push(input.arbitrary()?),
            false => text.extend(input.choose(words)?.bytes()),
        }
    }
    Ok(text)
}
