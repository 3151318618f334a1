//! The options that a socket asks for, and the queue and buffer sizes that result from them.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::protocol::{IomapSize, PromotionTag};
use crate::verbs::PathRecord;
use shared::upstream::Defaults;

/// Receives posted beyond the credits granted, for the messages that cost no credit.
pub const SPARE_RECEIVES: u32 = 16;

const DEFAULT_BUFFER: u32 = 128 * 1024;
const DEFAULT_QUEUE: u32 = 384;
const DEFAULT_INLINE: u32 = 64;
const SEND_BUFFER: RangeInclusive<u32> = 4096..=1 << 28;
const RECEIVE_BUFFER: RangeInclusive<u32> = 2..=1 << 28;
const QUEUE: RangeInclusive<u32> = 16..=65_534;
/// The lower bound is the size of a buffer advertisement, so that one can always be sent inline.
const INLINE: RangeInclusive<u32> = 16..=65_534;

/// When to send keepalives.
#[derive(Clone, Copy, Debug)]
pub struct KeepaliveTimes {
    pub period: Duration,
    /// How long a keepalive may stay unanswered. An adapter times out by itself, but Soft-RoCE retries for ever.
    pub patience: Duration,
}

/// Sizes are in bytes or entries, with no further scaling. `None` selects the default.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub send_buffer: Option<u32>,
    pub receive_buffer: Option<u32>,
    pub send_queue: Option<u32>,
    pub receive_queue: Option<u32>,
    pub inline: Option<u32>,
    pub iomap_entries: Option<u32>,
    pub traffic_class: Option<u8>,
    pub v6_only: bool,
    /// Set for the link of a promoted TCP connection.
    pub promotion_tag: Option<PromotionTag>,
    /// Takes the place of all that earlier connects have shown about the destination.
    pub connect_limit: Option<Duration>,
    pub reuse_address: bool,
    pub keepalive: Option<KeepaliveTimes>,
    /// Replaces route resolution. Once connected, it is the path in use.
    pub route: Option<PathRecord>,
    /// The local address of an `AF_IB` socket.
    pub native: Option<SocketAddr>,
}

impl From<&Defaults> for Options {
    fn from(defaults: &Defaults) -> Self {
        let Defaults { send_buffer, receive_buffer, send_queue, receive_queue, inline, iomap_entries, .. } = *defaults;
        Self { send_buffer, receive_buffer, send_queue, receive_queue, inline, iomap_entries, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub send_buffer: u32,
    pub receive_buffer: u32,
    pub send_queue: u16,
    pub credits: u16,
    pub inline: u32,
    pub iomap: IomapSize,
}

impl Options {
    /// A copy in which each size is set: to its default if it was `None`, and within the valid range.
    pub fn or_defaults(&self) -> Self {
        self.with_sizes(self.sizes(u32::MAX))
    }

    /// The nearest sizes that work on a device whose queues hold `max_queue` entries.
    pub(super) fn sizes(&self, max_queue: u32) -> Sizes {
        let within = |wanted: u32, range: RangeInclusive<u32>| wanted.clamp(*range.start(), *range.end());
        let queue = |wanted: Option<u32>, most| within(wanted.unwrap_or(DEFAULT_QUEUE).min(most), QUEUE) as u16;
        Sizes {
            send_buffer: within(self.send_buffer.unwrap_or(DEFAULT_BUFFER), SEND_BUFFER),
            receive_buffer: within(self.receive_buffer.unwrap_or(DEFAULT_BUFFER), RECEIVE_BUFFER),
            send_queue: queue(self.send_queue, max_queue),
            credits: queue(self.receive_queue, max_queue.saturating_sub(SPARE_RECEIVES)),
            inline: within(self.inline.unwrap_or(DEFAULT_INLINE), INLINE),
            iomap: IomapSize::at_most(self.iomap_entries.unwrap_or(0)),
        }
    }

    pub(super) fn with_sizes(&self, sizes: Sizes) -> Self {
        Self {
            send_buffer: Some(sizes.send_buffer),
            receive_buffer: Some(sizes.receive_buffer),
            send_queue: Some(sizes.send_queue.into()),
            receive_queue: Some(sizes.credits.into()),
            inline: Some(sizes.inline),
            iomap_entries: Some(sizes.iomap.entries()),
            ..*self
        }
    }
}
