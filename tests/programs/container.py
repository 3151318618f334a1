"""One end of a connection between containers. Every byte is checked.

container.py serve|ask WORK ADDRESS PORT KEY [OWN_PORT]
"""

import itertools
import os
import random
import signal
import socket
import sys

# A download is long, because its writer turns to TCP for a while whenever the reader stalls.
ROUNDS, REQUEST, PIECES, PIECE = 20_000, 100, 40_000, 1 << 16

role, work, address, port, key, *own_port = sys.argv[1:]
family = socket.AF_INET6 if ":" in address else socket.AF_INET
noise = random.Random(key).randbytes(2 * PIECE)
rounds = {"endless": itertools.count(), "few": range(200)}.get(work, range(ROUNDS))


def message(number, size):
    return noise[number * 7 % PIECE :][:size]


def expect(sock, number, size):
    wanted, got = message(number, size), b""
    while len(got) < size:
        more = sock.recv(size - len(got))
        assert more, f"the stream ended in message {number}"
        got += more
    assert got == wanted, f"message {number} is wrong"


def serve(sock):
    if work == "download":
        expect(sock, 0, REQUEST)
        for number in range(PIECES):
            sock.sendall(message(number, PIECE))
        return
    for number in rounds:
        expect(sock, number, REQUEST)
        # A write that the kernel holds back cannot be a probe.
        sock.sendall(message(number + 1, REQUEST), socket.MSG_MORE if work == "corked" else 0)
        if work == "corked":
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if work == "killed-with-input":
        sock.recv(1, socket.MSG_PEEK)
    if work.startswith("killed"):
        sock.sendall(message(0, REQUEST))
        os.kill(os.getpid(), signal.SIGKILL)
    if work == "few":
        print("done", flush=True)
        signal.pause()


def ask(sock):
    if work == "download":
        sock.sendall(message(0, REQUEST))
        for number in range(PIECES):
            expect(sock, number, PIECE)
    else:
        for number in rounds:
            sock.sendall(message(number, REQUEST))
            expect(sock, number + 1, REQUEST)
    if work == "killed-with-input":
        sock.sendall(b"never read")
    if work.startswith("killed"):
        expect(sock, 0, REQUEST)
    try:
        print("end:", sock.recv(1))
    except ConnectionResetError:
        print("end: reset")


if role == "serve":
    with socket.create_server((address, int(port)), family=family) as listener:
        print("listening", flush=True)
        with listener.accept()[0] as accepted:
            serve(accepted)
else:
    source = ("", int(own_port[0])) if own_port else None
    with socket.create_connection((address, int(port)), source_address=source) as connected:
        ask(connected)
