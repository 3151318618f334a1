//! The queue pair of one local address, with its buffers.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use crate::Options;
use crate::protocol::datagram::PACKET_SIZE;
use crate::verbs::{AddressHandle, BATCH, Completion, DatagramQueuePair, EventChannel, Id, uninherited_mapping};
use runtime::log::debug;
use sys::memory::Mapping;
use sys::{Errno, Result};

/// Each receive starts with room for the routing header.
const ROUTING_HEADER: usize = 40;
const SLOT: usize = ROUTING_HEADER + PACKET_SIZE;
/// An adapter fails the whole queue pair if a packet is longer than its receive buffer. So every receive ends in one
/// shared spill area, which extends it to the largest MTU.
const SPILL: usize = 4096 - PACKET_SIZE;

/// How many packets can be sent, and received, at once.
pub fn depths(options: &Options, max_queue: u32) -> (usize, usize) {
    let sizes = options.sizes(max_queue);
    let depth = |queue: u16, buffer: u32| usize::from(queue).min(buffer as usize / PACKET_SIZE).max(1);
    (depth(sizes.send_queue, sizes.send_buffer), depth(sizes.credits, sizes.receive_buffer))
}

pub struct Port {
    pub queue_pair: DatagramQueuePair,
    /// The send slots, the receive slots and the spill.
    memory: Arc<Mapping>,
    sends: usize,
    receives: usize,
    next_send: usize,
    batch: Vec<Completion>,
}

impl Port {
    pub fn open(channel: &Arc<EventChannel>, local: SocketAddr, options: &Options) -> Result<Self> {
        let id = Id::for_datagrams(channel, 0)?;
        if options.reuse_address {
            id.allow_address_reuse()?;
        }
        id.bind(local)?;
        if id.is_iwarp() {
            return Err(Errno::NOTSUP);
        }
        let (sends, receives) = depths(options, id.max_queue()?);
        let memory = uninherited_mapping((sends + receives) * SLOT + SPILL)?;
        let mut queue_pair = DatagramQueuePair::new(id, &memory, sends as u32, receives as u32)?;
        // Arm at once: a thread may already sleep on the socket, and it could not arm a port that did not exist.
        queue_pair.arm()?;
        let spill = spill(&memory);
        (sends..sends + receives).try_for_each(|index| queue_pair.post_receive(&slot(index * SLOT), &spill))?;
        Ok(Self { queue_pair, memory, sends, receives, next_send: 0, batch: Vec::with_capacity(BATCH) })
    }

    pub fn has_room(&self) -> bool {
        self.queue_pair.sends_in_flight() < self.sends
    }

    /// The caller must have checked `has_room`.
    pub fn send(&mut self, packet: &[u8], to: &Arc<AddressHandle>, queue_pair: u32) -> Result<()> {
        let start = self.next_send * SLOT;
        self.memory.span().part(start, packet.len()).ok_or(Errno::MSGSIZE)?.write(packet);
        self.queue_pair.post_send(&(start..start + packet.len()), to, queue_pair)?;
        self.next_send = (self.next_send + 1) % self.sends;
        Ok(())
    }

    /// Calls `deliver` with a copy of each packet that has arrived. After an error the port cannot be used again.
    pub fn poll(&mut self, mut deliver: impl FnMut(&[u8])) -> Result<()> {
        for _ in 0..=(self.sends + self.receives) / BATCH {
            let count = self.queue_pair.poll(&mut self.batch)?;
            for completion in &self.batch {
                if let Some(reason) = completion.failure {
                    debug!("rdma: a datagram queue pair stops: {reason}");
                    return Err(Errno::IO);
                }
                let (start, mut packet) = (completion.id as usize, [0; PACKET_SIZE]);
                let length = (completion.length as usize).saturating_sub(ROUTING_HEADER).min(PACKET_SIZE);
                self.memory.span().part(start + ROUTING_HEADER, length).ok_or(Errno::FAULT)?.read(&mut packet);
                self.queue_pair.post_receive(&slot(start), &spill(&self.memory))?;
                if completion.length as usize <= SLOT {
                    deliver(&packet[..length]);
                }
            }
            if count < BATCH {
                break;
            }
        }
        Ok(())
    }
}

fn slot(start: usize) -> Range<usize> {
    start..start + SLOT
}

fn spill(memory: &Mapping) -> Range<usize> {
    memory.span().len() - SPILL..memory.span().len()
}
