//! The report for people.

use super::verdict::{Place, Port, Report, Verdict};
use crate::columns::{percent, short, wrapped};
use crate::output::{BAD, DOUBTFUL, GOOD, HEADING, escaped};
use std::time::Duration;

fn item(label: &str, text: &str) -> String {
    wrapped(&format!("  {label:9}"), &escaped(text), &" ".repeat(12))
}

fn connections(count: u64) -> String {
    format!("{count} connection{}", if count == 1 { "" } else { "s" })
}

fn port(port: &Port) -> String {
    let (style, verdict) = match port.verdict {
        Verdict::Yes => (GOOD, "would be accelerated"),
        Verdict::Partly => (DOUBTFUL, "would partly be accelerated"),
        Verdict::No => (BAD, "would stay on TCP"),
    };
    let mut text = format!("\n{HEADING}Port {}, as {}:{HEADING:#} {style}{verdict}{style:#}\n", port.port, port.role);
    let (bound, lifetime) =
        (if port.is_sampled { "at least " } else { "" }, Duration::from_secs_f64(port.median_seconds));
    text += &item("traffic", &format!("{bound}{} with {} bytes", connections(port.connections), short(port.bytes)));
    text += &item("median", &format!("{} calls in {lifetime:.1?}", short(port.median_calls)));
    let place =
        if port.peer == Place::ThisHost { "on this host" } else { "on another host, or in another network namespace" };
    text += &item("peer", &format!("{}, {place}", port.peer_address));
    if port.verdict != Verdict::No {
        let path = if port.peer == Place::ThisHost { "shared memory" } else { "RDMA" };
        text += &item("share", &format!("up to {} of the bytes would take {path}", percent(port.fast_share)));
    }
    text.extend(port.conditions.iter().map(|condition| item("provided", condition)));
    for obstacle in &port.obstacles {
        text += &item(
            "obstacle",
            &format!("{}, for {}: {}", obstacle.code, connections(obstacle.connections), obstacle.finding),
        );
        text += &item("fix", &obstacle.fix);
    }
    text
}

pub fn render(report: &Report) -> String {
    let mut text = format!("\nrsrs watched the program on plain TCP for {:.1} s.\n", report.seconds);
    text.extend(report.program_obstacle.iter().map(|obstacle| item("obstacle", obstacle)));
    text.extend(report.ports.iter().map(port));
    if report.ports.is_empty() {
        text += "It saw no TCP connection.\n";
    } else if report.ports.iter().any(|port| port.verdict != Verdict::No) {
        text += "\nNo speed-up was measured. To find it, time the same work under `rsrs run`.\n";
    }
    text
}
