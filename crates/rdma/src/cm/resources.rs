//! Makes what a connection needs on its device: a completion channel, a queue pair and registered memory.

use std::sync::Arc;

use super::pool::{BlockInUse, Pool};
use crate::Options;
use crate::protocol::Mode;
use crate::transport::Endpoint;
use crate::verbs::{CompletionChannel, Id, QueuePair};
use runtime::log::info;
use sys::{Errno, Result, clock};

pub fn new_channel(id: &Id) -> Result<CompletionChannel> {
    CompletionChannel::new(id).inspect_err(|error| info!("rdma: cannot make a completion channel: {error}"))
}

/// Makes the queue pair and its memory. Any error of the device becomes ENOMEM: it is a local shortage, and
/// `Destinations` must not record it against the peer.
pub fn new_endpoint(
    id: &Arc<Id>,
    channel: Option<CompletionChannel>,
    options: &Options,
    pool: &mut Pool,
) -> Result<(Endpoint, BlockInUse)> {
    let (mode, mut taken) = (if id.is_iwarp() { Mode::Send } else { Mode::Immediate }, None);
    let endpoint = pool.max_queue(id).and_then(|max_queue| {
        Endpoint::new(options.sizes(max_queue), mode, |extent, capacity| {
            let block = &taken.insert(pool.take(id, extent)?).block;
            Ok((block.memory.clone(), QueuePair::new(id, block, capacity, channel)?))
        })
    });
    match endpoint {
        Ok(endpoint) => Ok((endpoint, taken.ok_or(Errno::NOMEM)?)),
        Err(error) => {
            info!("rdma: cannot set up a queue pair (is `ulimit -l` too low?): {error}");
            taken.into_iter().for_each(|memory| pool.put(memory, clock::now()));
            Err(Errno::NOMEM)
        }
    }
}
