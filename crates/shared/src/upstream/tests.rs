use super::*;
use libc::{AF_INET, AF_INET6};

/// Reads a folder that holds one file.
fn read<T>(name: &str, text: &str, read: impl FnOnce(&mut Config) -> T) -> (T, Vec<String>) {
    let folder = std::env::temp_dir().join(format!("rsrs-config-{}", rustix::thread::gettid().as_raw_pid()));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join(name), text).unwrap();
    let mut config = Config::new(folder.clone());
    let value = read(&mut config);
    std::fs::remove_dir_all(folder).unwrap();
    (value, config.complaints)
}

fn rules(text: &str) -> (Rules, Vec<String>) {
    read("preload_config", text, |config| Rules::read(config, "Redis-server"))
}

fn spellings(text: &str) -> [String; 8] {
    let changed = [("\n", "\r\n"), ("\n", "\r"), ("\n", "\n\n"), (" ", "\t"), ("\n", " \t\n")];
    let [a, b, c, d, e] = changed.map(|(from, to)| text.replace(from, to));
    [a, b, c, d, e, format!("\u{feff}{text}"), text.to_uppercase(), text.trim_end().into()]
}

#[test]
fn the_way_a_file_was_saved_does_not_matter() {
    let text = "redis af_inet sock_stream tcp\n# why\nnginx * * *\n* pf_inet6 * ipproto_udp\n";
    for spelling in spellings(text) {
        assert_eq!(rules(&spelling), (rules(text).0, vec![]), "{spelling:?}");
    }
    for spelling in spellings("4096\n") {
        let wanted = Defaults { receive_buffer: Some(4096), ..Defaults::default() };
        assert_eq!(read("mem_default", &spelling, Defaults::read), (wanted, vec![]), "{spelling:?}");
    }
}

#[test]
fn rules_name_programs_by_prefix_and_datagrams_by_name() {
    let allowed = |text| {
        let sockets = [(RuleKind::Stream, AF_INET), (RuleKind::Stream, AF_INET6), (RuleKind::Datagram, AF_INET)];
        sockets.map(|(kind, domain)| rules(text).0.allow(kind, || domain))
    };
    assert_eq!(allowed("# nothing"), [true, true, false]);
    assert_eq!(allowed("redis inet4 * *"), [false, false, false]);
    assert_eq!(allowed("* * * *"), [true, true, false]);
    assert_eq!(allowed("redis inet * *"), [true, false, false]);
    assert_eq!(allowed("redis * dgram *"), [false, false, true]);
    assert_eq!(allowed("redis-server2 * * *"), [false, false, false]);
}

#[test]
fn a_bad_line_is_reported_and_the_others_apply() {
    let (found, complaints) = rules("redis inet4 * *\r\n\r\nredis inet6 * *\r\nredis\r\n* * stream udp");
    assert_eq!(found, rules("redis inet6 * *").0);
    let causes: Vec<_> = complaints.iter().map(|text| text.split_once("/preload_config:").unwrap().1).collect();
    assert_eq!(
        causes,
        [
            "1: expected INET, INET6, IB or *, found \"inet4\"",
            "4: expected 4 fields (program domain type protocol), found 1",
            "5: no stream socket speaks udp"
        ]
    );
    let (defaults, complaints) = read("iomap_size", "-1\n8\n9\n", Defaults::read);
    assert_eq!((defaults.iomap_entries, complaints.len()), (Some(8), 2));
}
