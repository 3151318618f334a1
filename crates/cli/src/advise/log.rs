//! The library's log, which has a line for each connection that the program has closed.

use super::observation::{Hindrance, Observation};
use crate::output::{self, Context};
use shared::reason::Reason;
use std::collections::{BTreeSet, HashMap};
use std::fs::Permissions;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;
use sys::tcp::Addresses;
use tempfile::{Builder, NamedTempFile, TempDir};

/// The program's children may run as other users, so anyone who knows the file's name may write to it. The name is
/// random, in a folder that only we can list.
pub struct Log {
    file: NamedTempFile,
    _folder: TempDir,
}

#[derive(Default)]
pub struct Logged {
    pub closed: Vec<Observation>,
    /// The processes whose sockets the library has not followed.
    pub refusals: HashMap<i32, Reason>,
}

fn field<'a>(message: &'a str, name: &str) -> Option<&'a str> {
    message.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn reason(message: &str) -> Option<Reason> {
    let code = field(message, "reason")?;
    Reason::ALL.iter().copied().find(|reason| reason.code() == code)
}

/// Also returns when the connection began, which tells it from a later one with the same addresses.
fn closed(message: &str) -> Option<(u64, Observation)> {
    let ["closed", local, "->", peer] = message.split(' ').take(4).collect::<Vec<_>>()[..] else { return None };
    let number = |name| field(message, name)?.parse::<u64>().ok();
    // We have disabled the fast paths ourselves, and a shutdown comes at a connection's end.
    let reason = reason(message).filter(|reason| !matches!(reason, Reason::Disabled | Reason::Closing));
    let observation = Observation {
        addresses: Addresses { local: local.parse().ok()?, peer: peer.parse().ok()? }.canonical(),
        is_client: field(message, "role")? == "client",
        bytes: number("tcp_sent")?.checked_add(number("tcp_received")?)?,
        calls: number("tcp_calls")?,
        lifetime: Duration::from_micros(number("lasted_us")?),
        hindrance: reason.map(Hindrance::Reason),
        is_sampled: false,
    };
    Some((number("began_us")?, observation))
}

impl Log {
    pub fn create() -> Result<Self, String> {
        let create = || {
            let folder = Builder::new().prefix("rsrs-advise-").permissions(Permissions::from_mode(0o700)).tempdir()?;
            let file = Builder::new().prefix("log-").rand_bytes(24).tempfile_in(&folder)?;
            file.as_file().set_permissions(Permissions::from_mode(0o622))?;
            std::fs::set_permissions(&folder, Permissions::from_mode(0o711)).map(|()| Self { file, _folder: folder })
        };
        create().context("cannot make a temporary file")
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Passes the library's warnings on, such as those about bad settings.
    pub fn read(&self) -> Result<Logged, String> {
        let (mut logged, mut places, mut warnings) = (Logged::default(), HashMap::new(), BTreeSet::new());
        for line in BufReader::new(self.file.as_file()).split(b'\n') {
            let line = String::from_utf8_lossy(&line.context("cannot read the library's log")?).into_owned();
            let Some((pid, rest)) = line.strip_prefix("rsrs[").and_then(|rest| rest.split_once("] ")) else { continue };
            match rest.split_once(": ") {
                Some(("warn", warning)) => _ = warnings.insert(warning.to_owned()),
                Some((_, message)) if let Some((began, new)) = closed(message) => {
                    // After a fork each holder logs its close, and the one that did the work has the most to say.
                    let key = (new.addresses.local, new.addresses.peer, began);
                    let place = *places.entry(key).or_insert(logged.closed.len());
                    match logged.closed.get_mut(place) {
                        Some(old) if (new.calls, new.lifetime) > (old.calls, old.lifetime) => *old = new,
                        Some(_) => {}
                        None => logged.closed.push(new),
                    }
                }
                Some((_, message)) if message.contains("are not followed") => {
                    logged.refusals.extend(pid.parse::<i32>().ok().zip(reason(message)));
                }
                _ => {}
            }
        }
        warnings.iter().for_each(|warning| output::warning(warning));
        Ok(logged)
    }
}
