//! The `RSRS_*` variables, with any value.

use crate::names::SampleNames;
use crate::scope::{Facts, Scope, unquoted};
use crate::settings::Settings;
use arbitrary::{Result, Unstructured};

const NAMES: &[&str] = &["TRANSPORTS", "CONNECT", "PROMOTE_AFTER", "SPIN_US", "RDMA_TOS", "GATE", "LOG", "STATS"];
const WORDS: &[&str] = &[
    "shm",
    "rdma",
    "none",
    "tcp-first",
    "shared",
    "debug",
    "off",
    "0x",
    "0",
    "7",
    "255",
    "4294967296",
    ",",
    " ",
    "-",
    "\n",
];

/// A valid value is accepted in any letter case and with surrounding spaces. A bad one is reported once, and replaced
/// by the strictest value if the setting restricts, and otherwise by the default.
pub fn settings(input: &mut Unstructured) -> Result<()> {
    let name = format!("RSRS_{}", input.choose(NAMES)?);
    let value = String::from_utf8_lossy(&text(input, WORDS)?).into_owned();
    let parse = |value: &str| Settings::parse(|asked| (asked == name).then(|| value.to_owned()));
    let (settings, complaints) = parse(&value);
    assert_eq!(parse(&format!(" {}\t", value.to_ascii_uppercase())).0, settings);
    if !complaints.is_empty() {
        assert!(matches!(&complaints[..], [only] if only.contains(&name) && only.contains("expected")));
        let replacement = match &name[..] {
            "RSRS_TRANSPORTS" | "RSRS_PROMOTE_AFTER" => ("RSRS_TRANSPORTS", "none"),
            "RSRS_STATS" => ("RSRS_STATS", "off"),
            _ => ("", ""),
        };
        assert_eq!(settings, Settings::parse(|asked| (asked == replacement.0).then(|| replacement.1.to_owned())).0);
    }
    Ok(())
}

const RULE_WORDS: &[&str] = &[
    "80",
    "65535",
    "65536",
    "-",
    ",",
    " ",
    "10.0.0.0",
    "::",
    "::ffff:",
    "[",
    "]",
    "/",
    "8",
    "96",
    "128",
    "redis",
    "*",
    ":",
    ";",
    "localhost",
    "db1",
    "host:",
    "program:",
];

/// A valid list excludes as `RSRS_EXCEPT` exactly what it includes as `RSRS_ONLY`, and one with a bad rule excludes
/// at least that. An answer given on partial facts does not change when more become known.
pub fn rules(input: &mut Unstructured) -> Result<()> {
    let list = String::from_utf8_lossy(&text(input, RULE_WORDS)?).into_owned();
    let server = Some(input.arbitrary()?);
    let facts = Facts { server_port: Some(input.arbitrary()?), server, peer: server };
    let [(only, _), (except, is_sound)] = ["RSRS_ONLY", "RSRS_EXCEPT"].map(|name| {
        let mut complaints = Vec::new();
        let scope = Scope::parse(|asked| (asked == name).then(|| list.clone()), &SampleNames, &mut complaints);
        assert!(complaints.iter().all(|complaint| complaint.contains(name)));
        let answer = scope.allows(facts);
        assert!(answer.is_some() && [None, answer].contains(&scope.allows(Facts::default())));
        (answer, complaints.is_empty())
    });
    if is_sound {
        assert_eq!(only == except, unquoted(&list).is_empty());
    } else {
        assert!(only == Some(false) || except == Some(false));
    }
    Ok(())
}

/// Generates text that mixes the parser's keywords with arbitrary bytes.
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
