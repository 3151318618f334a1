//! What the library and the `rsrs` command both know: the settings, the reasons for which a connection stays on
//! TCP, and the layout of the statistics. Nothing here keeps state.

#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod names;
pub mod reason;
pub mod rule;
pub mod scope;
pub mod settings;
pub mod statistics;
pub mod upstream;
