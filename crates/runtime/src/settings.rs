//! The settings of this process, read from its environment on first use.

use crate::{log, upstream};
use once_cell::race::OnceBox;
use shared::settings::{Level, Settings};
use std::cell::RefCell;
use std::time::Duration;
use sys::process;

static GIVEN: OnceBox<String> = OnceBox::new();

#[cold]
fn load() -> Box<Settings> {
    let given = RefCell::new(String::new());
    let (settings, complaints) = Settings::parse(|name| {
        let value = process::trusted_variable(name)?.to_string_lossy().into_owned();
        given.borrow_mut().extend([name, "=", &value, "\0"]);
        Some(value)
    });
    let _ = GIVEN.set(Box::new(given.into_inner()));
    if settings.log != Level::Off {
        log::open_configured_file();
        log::set_level(settings.log);
    }
    log::complain(&complaints);
    Box::new(settings)
}

#[inline]
pub fn settings() -> &'static Settings {
    static SETTINGS: OnceBox<Settings> = OnceBox::new();
    SETTINGS.get_or_init(load)
}

/// The variables that the settings were read from, each as `NAME=VALUE` and a zero byte.
pub fn given_variables() -> &'static str {
    GIVEN.get().map_or("", String::as_str)
}

/// The spin time that the user has chosen: `RSRS_SPIN_US`, or else `polling_time` in rdma-core's files.
#[inline]
pub fn given_spin() -> Option<Duration> {
    settings().spin.or_else(upstream::polling_time)
}
