//! The settings of rdma-core's rsockets for this process. Each file is read when the first socket needs it.

use crate::log;
use once_cell::race::OnceBox;
use shared::upstream::{Config, Defaults, Rules, folder};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// In microseconds, or beyond 32 bits while none is known.
static POLLING_TIME: AtomicU64 = AtomicU64::new(u64::MAX);

/// Threads may read at the same time. Only the one whose value is kept complains.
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

/// For `rsocket`.
pub fn defaults() -> &'static Defaults {
    static DEFAULTS: OnceBox<Defaults> = OnceBox::new();
    load(&DEFAULTS, |config| {
        let defaults = Defaults::read(config);
        defaults.polling_time.inspect(|&time| POLLING_TIME.store(time.into(), Relaxed));
        defaults
    })
}

/// For a preloaded `socket`, to which the `RS_*` variables apply as well.
pub fn preload_defaults() -> &'static Defaults {
    static DEFAULTS: OnceBox<Defaults> = OnceBox::new();
    load(&DEFAULTS, |config| defaults().with_environment(config))
}

/// Known only once a socket has needed the files.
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
