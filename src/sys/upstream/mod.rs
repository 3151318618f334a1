//! The settings of rdma-core's rsockets. Each is read when the first socket needs it.

#[cfg(any(fuzzing, all(test, not(loom))))]
pub mod fuzz;
mod rules;
#[cfg(test)]
mod tests;
mod text;

pub use rules::{Kind, Rules};

use super::{process, settings};
use once_cell::race::OnceBox;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use text::Config;

const FOLDER: &str = "/etc/rdma/rsocket";

/// In microseconds, or beyond 32 bits while none is known.
static POLLING_TIME: AtomicU64 = AtomicU64::new(u64::MAX);

/// What the files ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Defaults {
    pub receive_buffer: Option<u32>,
    pub send_buffer: Option<u32>,
    pub send_queue: Option<u32>,
    pub receive_queue: Option<u32>,
    pub inline: Option<u32>,
    pub iomap_entries: Option<u32>,
    polling_time: Option<u32>,
}

impl Defaults {
    fn read(config: &mut Config) -> Self {
        // Checked like the others, although no sleep here needs a timer.
        config.number("wake_up_interval");
        Self {
            receive_buffer: config.number("mem_default"),
            send_buffer: config.number("wmem_default"),
            send_queue: config.number("sqsize_default"),
            receive_queue: config.number("rqsize_default"),
            inline: config.number("inline_default"),
            iomap_entries: config.number("iomap_size"),
            polling_time: config.number("polling_time"),
        }
    }

    fn with_environment(self, config: &mut Config) -> Self {
        let mut variable = |name| config.variable(name, &process::trusted_variable(name)?.to_string_lossy());
        Self {
            send_queue: variable("RS_SQ_SIZE").or(self.send_queue),
            receive_queue: variable("RS_RQ_SIZE").or(self.receive_queue),
            inline: variable("RS_INLINE").or(self.inline),
            ..self
        }
    }
}

fn folder() -> PathBuf {
    settings::path("RSRS_CONFIG_DIR").map_or(FOLDER.into(), PathBuf::from)
}

/// Threads may read at the same time. Only the one whose value is kept complains.
fn load<T>(cell: &'static OnceBox<T>, read: impl Fn(&mut Config) -> T) -> &'static T {
    loop {
        if let Some(value) = cell.get() {
            return value;
        }
        let mut config = Config::new(folder());
        if cell.set(Box::new(read(&mut config))).is_ok() {
            settings::complain(&config.complaints);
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

#[allow(dead_code, reason = "only the tool asks")]
pub struct Inspection {
    pub folder: PathBuf,
    pub complaints: Vec<String>,
    /// `preload_config` has rules.
    pub restricts: bool,
}

/// Reads every file and variable, and applies none.
#[allow(dead_code, reason = "only the tool asks")]
pub fn inspect() -> Inspection {
    let mut config = Config::new(folder());
    Defaults::read(&mut config).with_environment(&mut config);
    let restricts = Rules::read(&mut config, "").restricts;
    Inspection { folder: folder(), complaints: config.complaints, restricts }
}
