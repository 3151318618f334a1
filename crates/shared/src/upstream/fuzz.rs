//! The configuration files, with any content.

use super::text::Config;
use super::{RuleKind, Rules};
use crate::fuzz::text;
use arbitrary::{Result, Unstructured};

const WORDS: &[&str] = &[
    "redis ",
    "* ",
    "* * *",
    "af_inet ",
    "inet6 ",
    "sock_stream ",
    "dgram ",
    "ipproto_udp",
    "tcp",
    "128",
    "4294967296",
    "#",
    "\n",
    "\r",
    "\t",
    "\u{feff}",
];

#[expect(clippy::unwrap_used)]
fn read(content: &[u8]) -> (Rules, Option<u32>, usize) {
    let folder = std::env::temp_dir().join(format!("rsrs-fuzz-{}", rustix::thread::gettid().as_raw_pid()));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("preload_config"), content).unwrap();
    let mut config = Config::new(folder.clone());
    let (rules, number) = (Rules::read(&mut config, "redis-server"), config.number("preload_config"));
    std::fs::remove_dir_all(folder).unwrap();
    assert!(config.complaints.iter().all(|complaint| complaint.contains("preload_config")));
    (rules, number, config.complaints.len())
}

/// Letter case and the kind of line end change nothing.
pub fn config_files(input: &mut Unstructured) -> Result<()> {
    let content = text(input, WORDS)?;
    let respelled: Vec<_> =
        content.iter().map(|&byte| if byte == b'\n' { b'\r' } else { byte.to_ascii_uppercase() }).collect();
    let outcome = read(&content);
    assert_eq!(outcome, read(&respelled));
    assert!(!outcome.0.allow(RuleKind::Datagram, || libc::AF_INET) || outcome.0 != Rules::default());
    Ok(())
}
