//! `preload_config`: which sockets of which programs may leave the kernel.

use super::text::Config;
use crate::settings;
use libc::c_int;
use sys::AF_IB;

const DOMAINS: [(&str, c_int); 3] = [("INET", libc::AF_INET), ("INET6", libc::AF_INET6), ("IB", AF_IB)];
const TYPES: [(&str, RuleKind); 2] = [("STREAM", RuleKind::Stream), ("DGRAM", RuleKind::Datagram)];
const PROTOCOLS: [(&str, RuleKind); 2] = [("TCP", RuleKind::Stream), ("UDP", RuleKind::Datagram)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleKind {
    Stream,
    Datagram,
}

/// `None` matches anything.
#[derive(Debug, PartialEq)]
struct PreloadRule {
    domain: Option<c_int>,
    kind: Option<RuleKind>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Rules {
    /// Whether the file restricts anything: it has a line, even for another program, or it could not be read.
    pub(super) restricts: bool,
    own: Vec<PreloadRule>,
}

impl Rules {
    pub fn read(config: &mut Config, own_name: &str) -> Self {
        let (mut rules, own_name) = (Self::default(), own_name.to_ascii_uppercase());
        let earlier_complaints = config.complaints.len();
        // `/dev/null` is the way to ask for no files at all.
        if settings::path("RSRS_CONFIG_DIR").is_some_and(|folder| folder != "/dev/null") {
            config.require_folder();
        }
        config.each_line("preload_config", |line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let [program, domain, kind, protocol] = fields[..] else {
                return Err(format!("expected 4 fields (program domain type protocol), found {}", fields.len()));
            };
            let domain = field(domain, &["AF_", "PF_"], &DOMAINS)?;
            let kinds = (field(kind, &["SOCK_"], &TYPES)?, field(protocol, &["IPPROTO_"], &PROTOCOLS)?);
            if kinds.0.zip(kinds.1).is_some_and(|(first, second)| first != second) {
                return Err(format!("no {kind} socket speaks {protocol}"));
            }
            rules.restricts = true;
            if program == "*" || own_name.starts_with(&program.to_ascii_uppercase()) {
                rules.own.push(PreloadRule { domain, kind: kinds.0.or(kinds.1) });
            }
            Ok(())
        });
        // The file lists what is allowed, so one that we cannot understand must not count as an empty one.
        if !rules.restricts
            && let Some(last) = config.complaints.iter_mut().skip(earlier_complaints).last()
        {
            last.push_str("; no program is listed, so connections stay on TCP");
            rules.restricts = true;
        }
        rules
    }

    /// Whether a socket of this kind and domain may leave the kernel. A datagram socket needs a rule that names its
    /// kind, because a datagram rsocket cannot talk to a plain UDP peer such as a DNS server.
    pub fn allow(&self, kind: RuleKind, domain: impl Fn() -> c_int) -> bool {
        let matches = |rule: &PreloadRule| {
            rule.kind.unwrap_or(RuleKind::Stream) == kind && rule.domain.is_none_or(|wanted| wanted == domain())
        };
        (kind == RuleKind::Stream && !self.restricts) || self.own.iter().any(matches)
    }
}

fn field<T: Copy>(text: &str, prefixes: &[&str], choices: &[(&str, T)]) -> Result<Option<T>, String> {
    let upper = text.to_ascii_uppercase();
    let bare = prefixes.iter().find_map(|prefix| upper.strip_prefix(prefix)).unwrap_or(&upper);
    match choices.iter().find(|(name, _)| *name == bare) {
        Some(&(_, value)) => Ok(Some(value)),
        None if text == "*" => Ok(None),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            Err(format!("expected {} or *, found {text:?}", names.join(", ")))
        }
    }
}
