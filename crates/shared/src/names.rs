//! What a name in a rule can stand for. The library runs before `main`, and in every program, so it asks no name server.

use rustix::fs::{Access, access};
use std::net::IpAddr;
use sys::{kernel, process};

/// Services have a short `PATH`, or none.
const USUAL_FOLDERS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub trait Names {
    /// What this program is called.
    fn own(&self) -> Vec<String>;
    fn is_installed(&self, program: &str) -> bool;
    /// The text of `/etc/hosts`.
    fn hosts(&self) -> String;

    fn addresses(&self, host: &str) -> Vec<IpAddr> {
        let address = |line: &str| {
            let mut words = line.split('#').next()?.split_whitespace();
            words.next()?.parse().ok().filter(|_| words.any(|name| name.eq_ignore_ascii_case(host)))
        };
        self.hosts().lines().filter_map(address).collect()
    }
}

pub struct SystemNames;

impl Names for SystemNames {
    fn own(&self) -> Vec<String> {
        process::own_names()
    }

    fn is_installed(&self, program: &str) -> bool {
        let path = std::env::var("PATH").unwrap_or_default();
        let mut folders = path.split(':').chain(USUAL_FOLDERS.split(':')).filter(|folder| folder.starts_with('/'));
        folders.any(|folder| access(format!("{folder}/{program}"), Access::EXISTS).is_ok())
    }

    fn hosts(&self) -> String {
        let bytes = kernel::open_to_read("/etc/hosts").and_then(|file| kernel::read_all(&file));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }
}

/// A host that is the same wherever a test runs.
#[cfg(any(test, feature = "fuzz"))]
pub struct SampleNames;

#[cfg(any(test, feature = "fuzz"))]
impl Names for SampleNames {
    fn own(&self) -> Vec<String> {
        vec!["redis-server".into(), "redis".into()]
    }

    fn is_installed(&self, program: &str) -> bool {
        ["nginx", "7z", "python3.11"].contains(&program)
    }

    fn hosts(&self) -> String {
        "10.0.0.5 db1 db1.example.com # db2\n2001:db8::5\tdb1\n10.0.0.6 redis\n".into()
    }
}
