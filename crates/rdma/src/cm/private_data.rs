//! The bytes that travel with a connect request and with its reply.

use std::net::SocketAddr;

use crate::Options;
use crate::protocol::{HELLO_SIZE, Hello};
use crate::transport::Endpoint;
use runtime::log::debug;
use sys::{Errno, Result};

pub fn encode(endpoint: &Endpoint, options: &Options) -> Vec<u8> {
    let hello = endpoint.hello().encode();
    options.promotion_tag.map_or_else(|| hello.to_vec(), |promotion_tag| promotion_tag.wrap(&hello))
}

pub fn decode(private_data: &[u8], options: &Options, sender: SocketAddr) -> Result<Hello> {
    let opened = options
        .promotion_tag
        .map(|promotion_tag| promotion_tag.open(private_data, HELLO_SIZE, sender.ip()).ok_or(Errno::CONNREFUSED));
    Hello::decode(opened.transpose()?.as_deref().unwrap_or(private_data)).map_err(|violation| {
        debug!("rdma: the peer is no rsocket: {violation:?}");
        Errno::NOTSUP
    })
}
