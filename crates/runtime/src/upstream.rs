//! The settings of rdma-core's rsockets for this process. Each file is read when the first socket needs it.

use crate::log;
use once_cell::race::OnceBox;
use shared::upstream::{Config, Defaults, Rules, folder};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The value of the file `polling_time`, in microseconds, or `u64::MAX` if none has been read.
static POLLING_TIME: AtomicU64 = AtomicU64::new(u64::MAX);

/// Fills `cell` on first use. Several threads may read the files at once, and only the one whose result is stored
/// logs the complaints.
fn load<T>(cell: &'static OnceBox<T>, read: impl Fn(&mut Config) -> T) -> &'static T {
    loop {
        if let Some(value) = cell.get() {
            return value;
        }
        let mut config = Config::new(folder());
        if cell.set(Box::new(read(&mut config))).is_ok() {
            log::complain(&config.complaints);
        }
    }
}

/// The defaults of a socket that `rsocket` makes.
pub fn defaults() -> &'static Defaults {
    static DEFAULTS: OnceBox<Defaults> = OnceBox::new();
    load(&DEFAULTS, |config| {
        let defaults = Defaults::read(config);
        defaults.polling_time.inspect(|&time| POLLING_TIME.store(time.into(), Relaxed));
        defaults
    })
}

/// The defaults of a socket that the preloaded `socket` makes. The `RS_*` variables override the files.
pub fn preload_defaults() -> &'static Defaults {
    static DEFAULTS: OnceBox<Defaults> = OnceBox::new();
    load(&DEFAULTS, |config| defaults().with_environment(config))
}

/// The spin time that the files ask for. It is `None` until the first socket has called `defaults`.
#[inline]
pub fn polling_time() -> Option<Duration> {
    u32::try_from(POLLING_TIME.load(Relaxed)).ok().map(|time| Duration::from_micros(time.into()))
}

/// The name that the program was started by, without its folder.
fn short_name() -> String {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What `preload_config` allows this program.
pub fn rules() -> &'static Rules {
    static RULES: OnceBox<Rules> = OnceBox::new();
    load(&RULES, |config| Rules::read(config, &short_name()))
}
