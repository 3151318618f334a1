//! The words in which the calls and the waits talk to every kind of socket and every route.
//!
//! Nothing here knows of a particular transport. `routes::route` lists the calls that use these types.

mod event;
mod readiness;
mod report;
mod transfer;

pub use event::Event;
pub use readiness::{ALWAYS, Hearing, INPUT, KernelRole, OUTPUT, Purpose, Readiness, SpinTarget, WakeFd};
pub use report::{Path, Report, RouteReport};
pub use transfer::{CallState, Copying, Direction, KernelCall, KernelOp, Payload, Probe, Read, SplitCall, Step, Write};
