//! A route through the fabric, in the form of `struct ibv_path_data`.

use zerocopy::byteorder::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::declarations::{ibv_ah_attr, ibv_gid, ibv_global_route};

/// The flags of a path that the kernel accepts: for the connection manager's own packets, primary, outbound and
/// inbound.
const USABLE: u32 = 0x01 | 0x02 | 0x08 | 0x20;
const VALUE_BITS: u8 = 6;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, PartialEq)]
#[repr(C)]
pub struct PathRecord {
    flags: u32,
    reserved: u32,
    service_id: [u8; 8],
    dgid: [u8; 16],
    pub(super) sgid: [u8; 16],
    dlid: u16,
    slid: u16,
    flow_label_and_hop_limit: U32,
    traffic_class: u8,
    reversible_and_count: u8,
    pkey: u16,
    service_level: [u8; 2],
    mtu: u8,
    rate: u8,
    packet_lifetime: u8,
    preference: u8,
    padding: [u8; 6],
}

impl PathRecord {
    /// Picks the entry that the kernel would use from an array of `ibv_path_data`. `None` if the array is empty or has
    /// a partial entry.
    pub fn choose(array: &[u8]) -> Option<Self> {
        let paths = || array.chunks(size_of::<Self>()).filter_map(|bytes| Self::read_from_bytes(bytes).ok());
        let chosen = paths().find(|path| path.flags == USABLE).or_else(|| paths().next());
        chosen.filter(|_| array.len().is_multiple_of(size_of::<Self>()))
    }

    /// The attributes for an address handle. The caller must still set the index of the source GID.
    pub(super) fn address(&self, port_num: u8) -> ibv_ah_attr {
        let (flow_label, hop_limit) =
            (self.flow_label_and_hop_limit.get() >> 8, self.flow_label_and_hop_limit.get() as u8);
        let (dgid, traffic_class) = (ibv_gid { raw: self.dgid }, self.traffic_class);
        ibv_ah_attr {
            grh: ibv_global_route { dgid, flow_label, sgid_index: 0, hop_limit, traffic_class },
            dlid: u16::from_be(self.dlid),
            sl: self.service_level[1],
            src_path_bits: 0,
            static_rate: value_of(self.rate),
            // RoCE has no LIDs, and always needs the routing header.
            is_global: (hop_limit > 1 || self.dlid == 0).into(),
            port_num,
        }
    }

    /// In bytes.
    pub fn mtu(&self) -> usize {
        128 << value_of(self.mtu).clamp(1, 5)
    }
}

fn value_of(selected: u8) -> u8 {
    selected & ((1 << VALUE_BITS) - 1)
}
