//! What every socket has, whatever its kind and route. Each part keeps its fields to itself.

mod attachments;
mod byte_count;
pub mod census;
mod context;
mod descriptors;
mod fork_switch;
mod holders;
pub mod kernel_options;
mod kernel_stream;
pub mod marks;
mod notifier;
mod outsiders;
mod preferences;
mod probe;
pub mod statistics;
pub mod urings;
mod watchers;

pub use attachments::{Attachments, has_any_had_lane};
pub use context::{Common, Context};
pub use fork_switch::{ForkRole, ForkSwitch, SwitchTurn};
pub use holders::NewProgram;
pub use notifier::Notifier;
pub use outsiders::note_new_process;
pub use preferences::{Preferences, keepalive, may_any_report_unread};
pub use probe::{Probes, has_any_probed};
pub use shm::share::Share;
pub use watchers::{Admission, Registration, SocketId, Watcher, WatcherId};
