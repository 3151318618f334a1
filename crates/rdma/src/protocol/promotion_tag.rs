//! Marks a connect request and its reply as belonging to the promotion of one TCP connection.

use std::net::IpAddr;

/// Replaces the rsocket version in the private data, so that ordinary rsocket listeners refuse.
const MARK: u8 = 0xd0;
const VERSION: u8 = 3;
const RSOCKET_VERSION: u8 = 1;

/// The TCP connection that a link is for. The link's own addresses give the rest of the tuple.
#[derive(Clone, Copy, Debug)]
pub struct PromotionTag {
    pub peer: IpAddr,
    pub server_port: u16,
}

impl PromotionTag {
    fn trailer(self) -> [u8; 3] {
        let [high, low] = self.server_port.to_be_bytes();
        [VERSION, high, low]
    }

    /// The private data that carries an rsocket `hello`.
    pub fn wrap(self, hello: &[u8]) -> Vec<u8> {
        [&[MARK], &hello[1..], &self.trailer()].concat()
    }

    /// The rsocket hello of `len` bytes, if `private_data` from `sender` is for this connection.
    pub fn open(self, private_data: &[u8], len: usize, sender: IpAddr) -> Option<Vec<u8>> {
        let (hello, trailer) = private_data.split_at_checked(len)?;
        let fits = hello[0] == MARK && trailer.starts_with(&self.trailer()) && sender.to_canonical() == self.peer;
        fits.then(|| [&[RSOCKET_VERSION], &hello[1..]].concat())
    }
}
