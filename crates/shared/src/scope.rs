//! `RSRS_ONLY` and `RSRS_EXCEPT`: which connections may leave TCP.

use ipnet::IpNet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

/// Appended to the warning about a bad value in a setting that restricts.
pub const STAYS_ON_TCP: &str = "every connection stays on TCP";

/// Drops surrounding spaces, and the quotes that some environment files, such as Docker's, leave in a value.
pub fn unquoted(text: &str) -> &str {
    text.trim_matches(|letter: char| letter.is_whitespace() || "\"'".contains(letter))
}

/// An IPv4-mapped subnet becomes the IPv4 subnet that it stands for, as a peer's address does before it is compared.
pub fn subnet(address: IpAddr, prefix: u8) -> Option<IpNet> {
    match address.to_canonical() {
        plain if plain != address && prefix >= 96 => IpNet::new(plain, prefix - 96).ok(),
        _ => IpNet::new(address, prefix).ok(),
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    /// A range of the server's port. The client's port is random, so rules never match on it.
    Ports(RangeInclusive<u16>),
    /// A subnet that contains the peer's address.
    Subnet(IpNet),
    Program(String),
}

/// Any word could be a program's name, so a mistyped port or address would pass for one and silently match nothing.
/// This refuses the words that are far more likely to be such a typing error.
fn program_name(text: &str) -> Result<String, &'static str> {
    const DOMAINS: [&str; 9] = ["com", "net", "org", "io", "local", "localdomain", "internal", "lan", "example"];
    let lower = text.to_ascii_lowercase();
    let is_number = |part: &str| part.parse::<u32>().is_ok();
    if text.contains(|letter: char| letter.is_whitespace() || "*;".contains(letter)) {
        Err("commas between rules, and no wildcards")
    } else if lower == "all" {
        Err("a port, a subnet or a program's name, and there is no rule for all")
    } else if lower == "localhost" || lower.rsplit_once('.').is_some_and(|(_, last)| DOMAINS.contains(&last)) {
        Err("an address in place of a host name")
    } else if !text.chars().all(|letter| letter.is_alphanumeric() || "._-+@".contains(letter))
        || !text.contains(char::is_alphabetic)
        || text.split(['.', '-']).take(2).all(is_number)
    {
        Err("a port, a subnet, or a program's name made of letters, digits and ._-+@")
    } else {
        Ok(text.to_owned())
    }
}

impl std::str::FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_made_of = |others: &str| text.chars().all(|letter| letter.is_ascii_digit() || others.contains(letter));
        if is_made_of("- ") {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let ports = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
            let ports = ports.filter(|ports| *ports.start() != 0 && !ports.is_empty());
            ports.map(Self::Ports).ok_or("a port from 1 to 65535, or a rising range such as 7000-7005")
        } else if is_made_of(".-*") || text.contains(['/', ':']) {
            let (address, prefix) = text.split_once('/').map_or((text, None), |(left, right)| (left, Some(right)));
            let subnet = address.trim_matches(['[', ']']).parse().ok().and_then(|address: IpAddr| {
                subnet(address, prefix.map_or(Ok(if address.is_ipv4() { 32 } else { 128 }), str::parse).ok()?)
            });
            subnet.map(Self::Subnet).ok_or("an address, a subnet such as 10.0.0.0/8, or a name without its folder")
        } else {
            program_name(text).map(Self::Program)
        }
    }
}

/// What is known of a connection so far.
#[derive(Clone, Copy, Default)]
pub struct Facts {
    pub server_port: Option<u16>,
    pub peer: Option<IpAddr>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Scope {
    only: Option<Vec<Rule>>,
    except: Vec<Rule>,
    /// What this program is called.
    names: Vec<String>,
}

impl Scope {
    /// A bad rule never accelerates more than the user meant. In `RSRS_ONLY` it matches nothing. In `RSRS_EXCEPT` it
    /// could have been meant for any connection, so it leaves all of them on TCP.
    pub fn parse(
        variable: impl Fn(&str) -> Option<String>,
        own_names: impl FnOnce() -> Vec<String>,
        complaints: &mut Vec<String>,
    ) -> Self {
        let list = |name| variable(name).filter(|text| !unquoted(text).is_empty());
        let mut read = |name: &str, list: &str, instead: &str| -> Vec<Option<Rule>> {
            let parse = |text: &str| {
                let complain =
                    |allowed| complaints.push(format!("ignoring {text:?} in {name}: expected {allowed}; {instead}"));
                text.parse().map_err(complain).ok()
            };
            list.split(',').map(unquoted).filter(|text| !text.is_empty()).map(parse).collect()
        };
        let only = list("RSRS_ONLY").map(|list| read("RSRS_ONLY", &list, "this rule matches nothing"));
        let except = list("RSRS_EXCEPT").map(|list| read("RSRS_EXCEPT", &list, STAYS_ON_TCP)).unwrap_or_default();
        if only.as_ref().is_some_and(Vec::is_empty) {
            complaints.push(format!("RSRS_ONLY has only commas: expected a rule; {STAYS_ON_TCP}"));
        }
        let only = only.map(|rules| rules.into_iter().flatten().collect());
        match except.into_iter().collect::<Option<Vec<_>>>() {
            None => Self { only: Some(Vec::new()), ..Self::default() },
            Some(except) if except.is_empty() && only.is_none() => Self::default(),
            Some(except) => Self { only, except, names: own_names() },
        }
    }

    fn any_matches(&self, rules: &[Rule], facts: Facts) -> Option<bool> {
        let mut answer = Some(false);
        for rule in rules {
            let matches = match rule {
                Rule::Ports(ports) => facts.server_port.map(|port| ports.contains(&port)),
                Rule::Subnet(subnet) => facts.peer.map(|peer| subnet.contains(&peer.to_canonical())),
                Rule::Program(name) => Some(self.names.iter().any(|own| own.eq_ignore_ascii_case(name))),
            };
            match matches {
                Some(true) => return Some(true),
                Some(false) => {}
                None => answer = None,
            }
        }
        answer
    }

    #[allow(dead_code, reason = "only the tool asks")]
    pub fn excludes_all_of(&self, subnet: IpNet) -> bool {
        self.except.iter().any(|rule| matches!(rule, Rule::Subnet(wider) if wider.contains(&subnet)))
    }

    /// `None` if the answer depends on a fact that is missing.
    pub fn allows(&self, facts: Facts) -> Option<bool> {
        let is_wanted = self.only.as_ref().map_or(Some(true), |only| self.any_matches(only, facts));
        match (is_wanted, self.any_matches(&self.except, facts)) {
            (Some(false), _) | (_, Some(true)) => Some(false),
            (Some(true), Some(false)) => Some(true),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(only: &str, except: &str) -> (Scope, Vec<String>) {
        let mut complaints = Vec::new();
        let variable = |name: &str| Some(if name == "RSRS_ONLY" { only } else { except }.to_owned());
        (Scope::parse(variable, || vec!["redis-server".into()], &mut complaints), complaints)
    }

    fn allows(only: &str, except: &str, port: u16, peer: &str) -> bool {
        let (scope, complaints) = parse(only, except);
        assert_eq!(complaints, [""; 0]);
        scope.allows(Facts { server_port: Some(port), peer: peer.parse().ok() }).unwrap()
    }

    #[test]
    fn any_rule_of_a_list_matches_and_an_exception_wins() {
        assert!(allows("", " ", 1, "::1"));
        assert!(allows("nginx, 7000 - 7005,", "", 7005, "::1") && !allows("nginx,7000-7005", "", 7006, "::1"));
        assert!(allows("Redis-Server", "22", 80, "::1") && !allows("redis-server", "22", 22, "::1"));
        assert!(!allows("redis", "", 80, "::1") && allows("", "7z,python3.11", 80, "::1"));
    }

    #[test]
    fn subnets_match_within_their_family() {
        assert!(allows("10.1.0.0/16", "", 1, "::ffff:10.1.255.3") && !allows("10.1.0.0/16", "", 1, "10.0.0.3"));
        assert!(allows("0.0.0.0/0", "", 1, "192.0.2.1") && !allows("0.0.0.0/0", "", 1, "::1"));
        assert!(allows("2001:DB8::/32", "[2001:db8::2]", 1, "2001:db8::1") && !allows("::/0", "", 1, "10.0.0.1"));
        assert!(allows("::ffff:10.0.0.0/104", "", 1, "10.2.3.4"));
    }

    #[test]
    fn an_answer_waits_only_for_facts_that_matter() {
        let port = |port| Facts { server_port: Some(port), peer: None };
        assert_eq!(parse("80", "redis-server").0.allows(Facts::default()), Some(false));
        assert_eq!(parse("80,redis-server", "").0.allows(Facts::default()), Some(true));
        assert_eq!([80, 81].map(|number| parse("80", "10.0.0.0/8").0.allows(port(number))), [None, Some(false)]);
    }

    #[test]
    fn quotes_do_not_matter() {
        for quoted in ["\"22,redis-server\"", "'22', 'redis-server'", "22,redis-server\r"] {
            assert_eq!(parse(quoted, quoted), parse("22,redis-server", "22,redis-server"));
        }
        assert_eq!(parse("\"\"", "''"), parse("", ""));
    }

    #[test]
    fn a_bad_rule_is_reported_and_allows_nothing() {
        let numbers = ["0", "65536", "9-8", "-1", "10.0.0/8", "10.0.0.0/33", "10.0.0.1:80", "10.0.0.x", "80–90"];
        let words = ["/bin/nc", "80 81", "a b", "*", "port=80", "!80", "“80”", "$PORT", "n\u{fffd}", "all", "db.lan"];
        for bad in numbers.into_iter().chain(words) {
            let among_good = format!("22,{bad}");
            for (name, (scope, complaints)) in
                [("RSRS_ONLY", parse(bad, "")), ("RSRS_EXCEPT", parse("80", &among_good))]
            {
                assert!(matches!(&complaints[..], [only] if only.contains(bad) && only.contains(name)), "{bad}");
                assert_eq!(scope.allows(Facts::default()), Some(false));
            }
        }
    }

    #[test]
    fn a_list_of_only_commas_has_no_rules() {
        let (scope, complaints) = parse(" , ", "");
        assert_eq!((scope.allows(Facts::default()), complaints.len()), (Some(false), 1));
        assert_eq!(parse("", ","), parse("", ""));
    }
}
