//! The settings of rdma-core's rsockets. This module only parses them.

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod rules;
#[cfg(test)]
mod tests;
mod text;

pub use rules::{RuleKind, Rules};

use crate::settings;
use std::path::PathBuf;
use sys::process;
pub use text::Config;

const FOLDER: &str = "/etc/rdma/rsocket";

/// What the files ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Defaults {
    pub receive_buffer: Option<u32>,
    pub send_buffer: Option<u32>,
    pub send_queue: Option<u32>,
    pub receive_queue: Option<u32>,
    pub inline: Option<u32>,
    pub iomap_entries: Option<u32>,
    pub polling_time: Option<u32>,
}

impl Defaults {
    pub fn read(config: &mut Config) -> Self {
        // The value is not used, because our waits need no timer. A bad one is still reported.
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

    pub fn with_environment(self, config: &mut Config) -> Self {
        let mut variable = |name| config.variable(name, &process::trusted_variable(name)?.to_string_lossy());
        Self {
            send_queue: variable("RS_SQ_SIZE").or(self.send_queue),
            receive_queue: variable("RS_RQ_SIZE").or(self.receive_queue),
            inline: variable("RS_INLINE").or(self.inline),
            ..self
        }
    }
}

pub fn folder() -> PathBuf {
    settings::path("RSRS_CONFIG_DIR").map_or(FOLDER.into(), PathBuf::from)
}

pub struct Inspection {
    pub folder: PathBuf,
    pub complaints: Vec<String>,
    /// `preload_config` leaves out the programs that it does not name.
    pub restricts: bool,
}

/// Reads every file and variable for `rsrs doctor`, and changes nothing.
pub fn inspect() -> Inspection {
    let mut config = Config::new(folder());
    Defaults::read(&mut config).with_environment(&mut config);
    let restricts = Rules::read(&mut config, "").restricts;
    Inspection { folder: folder(), complaints: config.complaints, restricts }
}
