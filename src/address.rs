//! Socket addresses in C form.

use libc::{sockaddr, sockaddr_in, sockaddr_in6, socklen_t};
use rdma::verbs::NativeAddress;
use rustix::net::SocketAddrAny;
use socket::{Destination, calls};
use std::net::SocketAddr;
use sys::buffer::is_plausible;
use sys::{Errno, Fd, Result};
use zerocopy::{FromBytes, IntoBytes};

/// # Safety
/// A plausible `start` must be readable for `len` bytes during `'a`.
pub unsafe fn bytes<'a, T>(start: *const T, len: socklen_t) -> Result<&'a [u8]> {
    match len as i32 {
        ..0 => Err(Errno::INVAL),
        0 => Ok(&[]),
        // SAFETY: the caller vouches for the bytes.
        _ if is_plausible(start) => Ok(unsafe { std::slice::from_raw_parts(start.cast(), len as usize) }),
        _ => Err(Errno::FAULT),
    }
}

/// # Safety
/// A plausible `address` must be readable for `len` bytes.
pub unsafe fn read_native(address: *const sockaddr, len: socklen_t) -> Result<SocketAddr> {
    // SAFETY: the same contract as this function's.
    let (native, _) = NativeAddress::read_from_prefix(unsafe { bytes(address, len) }?).map_err(|_| Errno::INVAL)?;
    native.to_socket_address().ok_or(Errno::AFNOSUPPORT)
}

/// # Safety
/// A plausible `address` must be readable for `len` bytes.
pub unsafe fn read_destination(address: *const sockaddr, len: socklen_t) -> Destination {
    let sizes = size_of::<libc::sa_family_t>()..=size_of::<libc::sockaddr_storage>();
    if !is_plausible(address) || !sizes.contains(&(len as usize)) {
        return Destination::Other;
    }
    // SAFETY: the caller vouches for the bytes, and their number is one that the type takes.
    let any = unsafe { SocketAddrAny::read(address.cast(), len) };
    let needed = match i32::from(any.address_family().as_raw()) {
        libc::AF_UNSPEC => return Destination::Nowhere,
        libc::AF_INET => size_of::<sockaddr_in>(),
        libc::AF_INET6 => size_of::<sockaddr_in6>(),
        _ => return Destination::Other,
    };
    if (len as usize) < needed {
        Destination::Other
    } else {
        any.try_into().map_or(Destination::Other, Destination::Address)
    }
}

/// Copies `bytes` out as the kernel does: as much as fits. Returns how much that was.
///
/// # Safety
/// A plausible `len` must be readable, and a plausible `target` writable for that many bytes.
pub unsafe fn copy_out(bytes: &[u8], target: *mut u8, len: *const socklen_t) -> Result<usize> {
    if !is_plausible(len) {
        return Err(Errno::FAULT);
    }
    // SAFETY: the caller vouches for `len`.
    let room = usize::try_from(unsafe { len.read_unaligned() } as i32).map_err(|_| Errno::INVAL)?;
    let count = room.min(bytes.len());
    if count != 0 && !is_plausible(target) {
        return Err(Errno::FAULT);
    }
    if count != 0 {
        // SAFETY: the caller vouches for `room` bytes at `target`.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), count) };
    }
    Ok(count)
}

/// # Safety
/// As for `copy_out`, and `len` must be writable.
pub unsafe fn write(address: SocketAddr, target: *mut sockaddr, len: *mut socklen_t) -> Result<usize> {
    let any = SocketAddrAny::from(address);
    // SAFETY: `any` holds as many bytes as it says, and the caller vouches for the rest.
    unsafe {
        copy_out(std::slice::from_raw_parts(any.as_ptr().cast(), any.addr_len() as usize), target.cast(), len)?;
        len.write_unaligned(any.addr_len());
    }
    Ok(0)
}

/// Like `write`, in the family of the socket at `fd`.
///
/// # Safety
/// As for `write`.
pub unsafe fn write_for(fd: Fd, address: SocketAddr, target: *mut sockaddr, len: *mut socklen_t) -> Result<usize> {
    // SAFETY: the same contract as this function's.
    unsafe {
        if socket::with(fd, |socket| calls::is_native(socket)) != Some(true) {
            return write(address, target, len);
        }
        copy_out(NativeAddress::from(address).as_bytes(), target.cast(), len)?;
        len.write_unaligned(size_of::<NativeAddress>() as socklen_t);
    }
    Ok(0)
}
