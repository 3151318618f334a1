//! `rsrs ping`: tests the fabric with RDMA Reads and Writes, in the protocol of rdma-core's `rping`.

mod client;
mod interrupt;
mod link;
mod options;
mod server;
mod session;
mod summary;

use crate::arguments::resolve;
use crate::output::{Context, Outcome};
use interrupt::Interrupt;
pub use options::Options;
use rdma::verbs::{EventChannel, Library, sysfs};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::sync::Arc;

fn open_channel() -> Result<Arc<EventChannel>, String> {
    if !sysfs::has_device() {
        return Err("this host has no RDMA device; `rsrs doctor` tells more".into());
    }
    let library = Library::load()?;
    EventChannel::new(library).map(Arc::new).context("cannot open a device")
}

pub fn run(options: &Options) -> Outcome {
    let address = resolve(options.address.as_deref().unwrap_or("0.0.0.0"), options.port)?;
    let source = options.source.as_deref().map(|source| resolve(source, 0)).transpose()?;
    // Each client takes two descriptors of a server.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let (interrupt, channel) = (Interrupt::catch().context("cannot catch signals")?, open_channel()?);
    match options.server {
        true => server::run(options, &channel, &interrupt, address),
        false => client::run(options, &channel, &interrupt, source, address),
    }
}
