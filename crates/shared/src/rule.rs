//! Reads the rules of `RSRS_ONLY` and `RSRS_EXCEPT` as people type them.

use crate::names::Names;
use ipnet::IpNet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

/// What was expected in place of a bad rule.
pub type Expected = &'static str;

const DOMAINS: [&str; 9] = ["com", "net", "org", "io", "local", "localdomain", "internal", "lan", "example"];
/// As a program's name each of these would match nothing, and would leave the rest of its phrase to mean something else.
const GRAMMAR: [&str; 7] = ["all", "not", "no", "except", "but", "and", "to"];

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
    /// The server's address and port.
    Server(IpNet, RangeInclusive<u16>),
    Program(String),
}

pub enum Reading {
    Clear(Vec<Rule>),
    Unclear {
        /// Both meanings in words, each with the way to write it.
        meanings: String,
        /// Matches no more than either meaning does.
        narrow: Vec<Rule>,
        /// Matches all that either does. `None` if that could be any connection.
        wide: Option<Vec<Rule>>,
    },
}

fn is_made_of(text: &str, besides_digits: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_digit() || besides_digits.contains(letter))
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, Expected> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = first.parse().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
    let ports = ports.filter(|ports| *ports.start() != 0 && !ports.is_empty());
    ports.ok_or("a port from 1 to 65535, or a rising range such as 7000-7005")
}

fn numeric_subnet(text: &str) -> Option<IpNet> {
    let (address, prefix) = text.split_once('/').map_or((text, None), |(left, right)| (left, Some(right)));
    let address: IpAddr = address.trim_matches(['[', ']']).parse().ok()?;
    let whole = if address.is_ipv4() { 32 } else { 128 };
    subnet(address, prefix.map_or(Ok(whole), |prefix| prefix.trim_end_matches(']').parse()).ok()?)
}

/// The addresses of a subnet, an address or a host's name.
fn place(text: &str, names: &impl Names) -> Result<Vec<IpNet>, Expected> {
    if text.eq_ignore_ascii_case("localhost") {
        return Ok(subnet(Ipv4Addr::LOCALHOST.into(), 8)
            .into_iter()
            .chain([IpAddr::from(Ipv6Addr::LOCALHOST).into()])
            .collect());
    }
    if is_made_of(text, ".-*") || text.contains(['/', ':', '[']) {
        let expected = "an address, a subnet such as 10.0.0.0/8, HOST:PORT, or a name without its folder";
        return numeric_subnet(text).map(|subnet| vec![subnet]).ok_or(expected);
    }
    let addresses: Vec<_> = names.addresses(text).iter().map(|address| address.to_canonical().into()).collect();
    if addresses.is_empty() { Err("an address, or the name of a host in /etc/hosts") } else { Ok(addresses) }
}

fn peers(subnets: Vec<IpNet>) -> Vec<Rule> {
    subnets.into_iter().map(Rule::Subnet).collect()
}

fn server(host: &str, port: &str, names: &impl Names) -> Result<Vec<Rule>, Expected> {
    if port == "*" {
        return place(host, names).map(peers);
    }
    let ports = ports(port)?;
    // That is how a listener on every address is written.
    if ["", "*", "0.0.0.0", "[::]", "::"].contains(&host) {
        return Ok(vec![Rule::Ports(ports)]);
    }
    Ok(place(host, names)?.into_iter().map(|subnet| Rule::Server(subnet, ports.clone())).collect())
}

/// Any word could be a program's name, so a mistyped port or address would pass for one and silently match nothing.
/// This refuses the words that are far more likely to be such a typing error.
fn program(text: &str) -> Result<Rule, Expected> {
    let is_number = |part: &str| part.parse::<u32>().is_ok();
    let is_name = text.chars().all(|letter| letter.is_alphanumeric() || "._-+@".contains(letter))
        && text.contains(char::is_alphabetic)
        && !text.split(['.', '-']).take(2).all(is_number);
    match is_name {
        true => Ok(Rule::Program(text.to_owned())),
        false => Err("a port, a subnet, or a program's name made of letters, digits and ._-+@"),
    }
}

fn bare_name(text: &str, names: &impl Names) -> Result<Reading, Expected> {
    let (program, lower) = (program(text)?, text.to_ascii_lowercase());
    if GRAMMAR.contains(&&lower[..]) {
        return Err("ports, addresses and programs, with no words between them, and there is no rule for all");
    }
    if lower == "localhost" || lower.rsplit_once('.').is_some_and(|(_, last)| DOMAINS.contains(&last)) {
        return place(text, names).map(peers).map(Reading::Clear);
    }
    let could_be_host = !text.contains(['_', '+', '@']);
    let is_program = || {
        names.own().iter().any(|own| own.eq_ignore_ascii_case(text))
            || names.is_installed(&lower)
            || names.is_installed(text)
    };
    let meanings =
        format!("the program (program:{text}) or a host (host:{text} if it is in /etc/hosts, or its address)");
    Ok(match place(text, names) {
        Ok(host) => Reading::Unclear { meanings, narrow: vec![], wide: Some([peers(host), vec![program]].concat()) },
        Err(_) if could_be_host && !is_program() => Reading::Unclear { meanings, narrow: vec![], wide: None },
        Err(_) => Reading::Clear(vec![program]),
    })
}

fn word(text: &str, names: &impl Names) -> Result<Reading, Expected> {
    let after = |prefix: &str| text.split_once(':').filter(|(kind, _)| kind.eq_ignore_ascii_case(prefix));
    let endpoint =
        text.rsplit_once(':').filter(|(_, port)| *port == "*" || (!port.is_empty() && is_made_of(port, "-")));
    let rules = match (endpoint, numeric_subnet(text)) {
        _ if is_made_of(text, "-") => vec![Rule::Ports(ports(text)?)],
        (Some((host, port)), Some(address)) if let Ok(rules) = server(host, port, names) => {
            let meanings = format!("an IPv6 address ([{text}]) or a port after one ([{host}]:{port})");
            return Ok(Reading::Unclear {
                meanings,
                narrow: vec![],
                wide: Some([rules, peers(vec![address])].concat()),
            });
        }
        (_, Some(subnet)) => peers(vec![subnet]),
        (Some((host, port)), None) => server(host, port, names)?,
        _ if let Some((_, name)) = after("program") => vec![program(name)?],
        _ if let Some((_, name)) = after("host") => peers(place(name, names)?),
        _ if is_made_of(text, ".-*") || text.contains(['/', ':']) => peers(place(text, names)?),
        _ => return bare_name(text, names),
    };
    Ok(Reading::Clear(rules))
}

/// Tools such as `nc` take a host and its port as two words.
fn host_and_port(host: &str, port: &str, names: &impl Names) -> Option<Reading> {
    let port_rule = Rule::Ports(ports(port).ok()?);
    let is_single = !host.contains('/') && !is_made_of(host, "-");
    let (subnets, narrow) = (place(host, names).ok().filter(|_| is_single)?, server(host, port, names).ok()?);
    let joined = if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    };
    let meanings = format!("one server ({joined}) or two rules ({host},{port})");
    Some(Reading::Unclear { meanings, narrow, wide: Some([peers(subnets), vec![port_rule]].concat()) })
}

/// Splits at spaces and quotes, but keeps a range such as `7000 - 7005` together.
fn words(phrase: &str) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    for word in phrase.split(|letter: char| letter.is_whitespace() || "\"'".contains(letter)) {
        match words.last_mut() {
            _ if word.is_empty() => {}
            Some(last) if (last.ends_with('-') || word.starts_with('-')) && is_made_of(word, "-") => *last += word,
            _ => words.push(word.to_owned()),
        }
    }
    words
}

/// Reads what stands between two commas, and returns each rule with its text. One bad word spoils them all, because it
/// may have been meant to restrict the others, as in `! 22`.
pub fn phrase(text: &str, names: &impl Names) -> Result<Vec<(String, Reading)>, Expected> {
    let (mut words, mut readings) = (words(text).into_iter().peekable(), Vec::new());
    while let Some(first) = words.next() {
        readings.push(match words.peek().and_then(|next| host_and_port(&first, next, names)) {
            Some(reading) => (format!("{first} {}", words.next().unwrap_or_default()), reading),
            None => (first.clone(), word(&first, names)?),
        });
    }
    Ok(readings)
}
