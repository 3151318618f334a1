//! The stream protocol against a peer that may send any word, and datagram headers.

use super::datagram::{UdpHeader, decode_source, encode_source};
use super::*;
use arbitrary::{Result, Unstructured};
use std::net::{IpAddr, SocketAddr};

/// A slot table that returns arbitrary bytes at each read, as a hostile peer could arrange.
struct HostileSlots<'a, 'b> {
    input: &'a mut Unstructured<'b>,
    table: TableLayout,
    offered: &'a mut Vec<Buffer>,
}

impl SlotTable for HostileSlots<'_, '_> {
    fn take(&mut self, index: u32) -> Option<[u8; SLOT_SIZE]> {
        assert!(index < self.table.slots);
        let bytes = self.input.arbitrary::<Option<_>>().ok()??;
        self.offered.push(Buffer::decode(bytes, self.table.order));
        Some(bytes)
    }
}

pub fn any_end(input: &mut Unstructured) -> Result<LocalOffer> {
    let (slots, order) = (input.int_in_range(2..=5)?, *input.choose(&[ByteOrder::Little, ByteOrder::Big])?);
    Ok(LocalOffer {
        credits: input.int_in_range(1..=u16::MAX)?,
        table: TableLayout { address: 0x1000, key: 7, slots, iomap: IomapSize::at_most(4), order },
        ring: Buffer { address: 0x10_0000, key: 9, length: input.int_in_range(2..=5000)? },
    })
}

fn is_inside(part: Buffer, address: u64, length: u64) -> bool {
    part.address >= address && part.address - address + u64::from(part.length) <= length
}

/// We read only inside our ring, and write only where the peer has asked us to.
pub fn messages(input: &mut Unstructured) -> Result<()> {
    let (local, mode) = (any_end(input)?, *input.choose(&[Mode::Immediate, Mode::Send])?);
    let hello = any_end(input)?.hello().encode();
    let Ok(peer) = Hello::decode(&maybe_corrupted(input, hello)?) else { return Ok(()) };
    let (mut protocol, mut offered) = (Protocol::new(&local, &peer, mode), vec![peer.first_buffer]);
    while !input.is_empty() {
        match input.int_in_range(0..=9)? {
            kind @ 0..=3 => {
                let word = match kind {
                    0 => input.arbitrary()?,
                    1 => mode.encode(Message::Update(input.arbitrary()?)),
                    _ => mode.encode(Message::Data(input.arbitrary::<u8>()?.into())),
                };
                let slots = &mut HostileSlots { input, table: local.table, offered: &mut offered };
                if mode.decode(word).and_then(|message| protocol.handle_message(message, true, slots)).is_err() {
                    return Ok(());
                }
            }
            4 => protocol.consume(input.arbitrary::<u16>()?.into()),
            5 => {
                let _ = protocol.iomap.learn(input.int_in_range(0..=5)?, input.arbitrary()?);
                assert!(protocol.iomap.find(input.arbitrary()?).is_none_or(|place| place.length != 0));
            }
            6 if input.ratio(1, 8)? => protocol.end(*input.choose(&[Ending::Shutdown, Ending::Disconnected])?),
            6 if protocol.iomap.capacity() != 0 => {
                protocol.iomap.offer(input.int_in_range(0..=protocol.iomap.capacity() - 1)?, IomapEntry::default());
            }
            _ => {
                let (ready, table) = (input.arbitrary::<Option<u32>>()?.unwrap_or(0), peer.table);
                match protocol.poll_transmit(ready as usize, ready).map_or(SendData::None, |transmit| transmit.payload)
                {
                    SendData::None => {}
                    SendData::Data { target } => {
                        assert!(target.length <= ready);
                        assert!(offered.iter().any(|buffer| is_inside(target, buffer.address, buffer.length.into())));
                    }
                    SendData::Advertisement { target, .. } | SendData::IomapEntry { target, .. } => {
                        assert!(is_inside(target, table.address, table.iomap_offset(table.iomap.entries())));
                    }
                }
            }
        }
        let [first, second] = protocol.readable();
        assert!(first.end <= local.ring.length as usize && second.end <= first.start);
        assert_eq!(first.len() + second.len(), protocol.unread());
    }
    Ok(())
}

/// Any header that decodes must decode to the same value after we encode it again.
pub fn datagrams(input: &mut Unstructured) -> Result<()> {
    let (source, mut packet) = (input.arbitrary::<IpAddr>()?, Vec::new());
    match input.int_in_range(0..=2)? {
        0 => UdpHeader { is_reply: input.arbitrary()?, queue_pair: input.arbitrary()? }.encode(source, &mut packet),
        1 => encode_source(SocketAddr::new(source, input.arbitrary()?), &mut packet),
        _ => {}
    }
    packet.truncate(input.int_in_range(0..=60)?);
    packet.extend(input.bytes(input.len())?);

    if let Some((header, payload)) = UdpHeader::decode(&packet, source) {
        let mut again = Vec::new();
        header.encode(source.to_canonical(), &mut again);
        again.extend(payload);
        assert_eq!(UdpHeader::decode(&again, source), Some((header, payload)));
    }
    if let Some((claimed, payload)) = decode_source(&packet) {
        let mut again = Vec::new();
        encode_source(claimed, &mut again);
        again.extend(payload);
        assert_eq!(decode_source(&again), Some((claimed, payload)));
    }
    Ok(())
}

/// A valid value, with perhaps one byte changed.
pub(crate) fn maybe_corrupted<const N: usize>(input: &mut Unstructured, mut bytes: [u8; N]) -> Result<[u8; N]> {
    if input.ratio(1, 4)? {
        bytes[input.choose_index(N)?] = input.arbitrary()?;
    }
    Ok(bytes)
}
