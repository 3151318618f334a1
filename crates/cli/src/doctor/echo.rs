//! The two ends of `rsrs doctor --report`: ordinary TCP programs, whose environment decides the path.

use super::devices;
use super::probe::socket_info;
use crate::output::{self, Context, Outcome};
use serde::{Deserialize, Serialize};
use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

/// A client's first byte says what it wants.
const DESCRIBE: u8 = b'D';
const ECHO: u8 = b'E';
const PING: usize = 64;
const PIECE: usize = 128 * 1024;
/// The stream repeats after this many bytes, a prime.
const PERIOD: usize = 1_000_003;
const PROMOTION_LIMIT: Duration = Duration::from_secs(5);
const MEASUREMENT: Duration = Duration::from_millis(700);
const SILENCE_LIMIT: Duration = Duration::from_secs(15);
/// Without a descriptor or a thread to spare, the server can only wait for a client to leave.
const PAUSE_WHEN_FULL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_parser = ["serve", "tcp", "rdma"])]
    role: String,
    address: SocketAddr,
}

#[derive(Serialize, Deserialize)]
pub struct Measurement {
    pub round_trip_us: f64,
    /// In each direction at once.
    pub gigabits: f64,
    pub share_on_rdma: f64,
    /// The code of the reason for TCP, if there is one.
    pub reason: String,
}

fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_read_timeout(Some(SILENCE_LIMIT))?;
    stream.set_write_timeout(Some(SILENCE_LIMIT))?;
    stream.set_nodelay(true)
}

fn serve_client(mut stream: TcpStream) -> io::Result<()> {
    let mut bytes = vec![0; PIECE];
    configure(&stream)?;
    stream.read_exact(&mut bytes[..1])?;
    match bytes[0] {
        DESCRIBE => stream.write_all(devices::describe_host().join("\n").as_bytes()),
        ECHO => loop {
            match stream.read(&mut bytes)? {
                0 => return Ok(()),
                count => stream.write_all(&bytes[..count])?,
            }
        },
        _ => Ok(()),
    }
}

/// Ends when its standard input does, and so with the process that has started it.
fn serve(address: SocketAddr) -> Outcome {
    let listener = TcpListener::bind(address).context(format!("cannot listen at {address}"))?;
    output::print("listening\n")?;
    thread::spawn(move || {
        for stream in listener.incoming() {
            if stream.and_then(|stream| thread::Builder::new().spawn(|| serve_client(stream))).is_err() {
                thread::sleep(PAUSE_WHEN_FULL);
            }
        }
    });
    io::copy(&mut io::stdin(), &mut io::sink()).context("cannot read").map(|_| 0)
}

fn connect(address: SocketAddr, wish: u8) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&address, SILENCE_LIMIT)?;
    configure(&stream).and_then(|()| stream.write_all(&[wish])).map(|()| stream)
}

/// What the server at `address` says of its host.
pub fn description(address: SocketAddr) -> io::Result<String> {
    let (stream, start) = (connect(address, DESCRIBE)?, Instant::now());
    // Another kind of server may talk for ever.
    let in_time = |byte| if start.elapsed() < SILENCE_LIMIT { byte } else { Err(io::ErrorKind::TimedOut.into()) };
    let bytes: io::Result<Vec<_>> = BufReader::new(stream).bytes().take(16 * 1024).map(in_time).collect();
    Ok(String::from_utf8_lossy(&bytes?).into_owned())
}

fn wrong_bytes() -> io::Error {
    io::Error::other("the bytes that came back are not those that were sent")
}

/// Plays ping-pong until `is_done`, and returns the number of round trips.
fn ping(mut stream: &TcpStream, pattern: &[u8], mut is_done: impl FnMut() -> bool) -> io::Result<u32> {
    let (mut rounds, mut reply) = (0, [0; PING]);
    while rounds == 0 || !is_done() {
        let message = &pattern[rounds as usize % PERIOD..][..PING];
        stream.write_all(message).and_then(|()| stream.read_exact(&mut reply))?;
        rounds += (reply == message).then_some(1).ok_or_else(wrong_bytes)?;
    }
    Ok(rounds)
}

/// Sends for as long as a measurement lasts, and returns how many bytes have come back.
fn flood(mut stream: &TcpStream, pattern: &[u8]) -> io::Result<usize> {
    thread::scope(|scope| {
        let writer = scope.spawn(move || {
            let (start, mut sent) = (Instant::now(), 0);
            while start.elapsed() < MEASUREMENT {
                stream.write_all(&pattern[sent % PERIOD..][..PIECE])?;
                sent += PIECE;
            }
            stream.shutdown(Shutdown::Write).map(|()| sent)
        });
        let (mut bytes, mut received) = (vec![0; PIECE], 0);
        while let count @ 1.. = stream.read(&mut bytes)? {
            let is_right = bytes[..count] == pattern[received % PERIOD..][..count];
            received += is_right.then_some(count).ok_or_else(wrong_bytes)?;
        }
        let sent = writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        (sent == received).then_some(received).ok_or_else(wrong_bytes)
    })
}

fn measure(address: SocketAddr, wants_rdma: bool) -> io::Result<Measurement> {
    let byte = |at: usize| ((at % PERIOD).wrapping_mul(2_654_435_761) >> 13) as u8;
    let pattern: Vec<u8> = (0..PERIOD + PIECE).map(byte).collect();
    let (stream, start) = (connect(address, ECHO)?, Instant::now());
    let info = || socket_info(&stream).unwrap_or_default();
    ping(&stream, &pattern, || !wants_rdma || !info().rdma.contains(&0) || start.elapsed() > PROMOTION_LIMIT)?;
    let start = Instant::now();
    let rounds = ping(&stream, &pattern, || start.elapsed() > MEASUREMENT)?;
    let round_trip_us = start.elapsed().as_secs_f64() * 1e6 / f64::from(rounds);
    let (before, start) = (info(), Instant::now());
    let bytes = flood(&stream, &pattern)? as f64;
    let gigabits = bytes * 8.0 / start.elapsed().as_secs_f64() / 1e9;
    let on_rdma = info().rdma.iter().sum::<u64>().saturating_sub(before.rdma.iter().sum());
    Ok(Measurement { round_trip_us, gigabits, share_on_rdma: on_rdma as f64 / (2.0 * bytes), reason: before.reason() })
}

pub fn run(Options { role, address }: &Options) -> Outcome {
    if role == "serve" {
        return serve(*address);
    }
    let measurement = measure(*address, role == "rdma").context("the transfer failed")?;
    output::print(&output::json(&measurement)?).map(|()| 0)
}
