"""A mock that shares the rendezvous folder with a connection's ends, and knows nothing of it.

stranger.py guess|relay|silent FOLDER. It prints a line for each thing that it gets.
"""

import contextlib
import os
import select
import socket
import sys
import time
from pathlib import Path

mode, folder = sys.argv[1], Path(sys.argv[2])
# A valid share: the caller's mark, and the base point of Ed25519.
SHARE = b"A" + bytes([0x58] + [0x66] * 31)


def unix_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def take(sock):
    text, files, _, _ = socket.recv_fds(sock, 100, 1)
    print("file" if files else f"message {len(text)}", flush=True)
    return text


def relay(path, listener):
    """Takes over the name, and passes on whatever the two ends say."""
    path.unlink()
    with unix_socket() as own:
        own.bind(str(path))
        path.chmod(0o666)
        own.listen()
        print("holding", flush=True)
        with own.accept()[0] as caller:
            other = {caller: listener, listener: caller}
            while text := take(ready := select.select(other, [], [])[0][0]):
                other[ready].send(text)
    print("relayed", flush=True)
    sys.exit()


print("watching", flush=True)
held = []
while True:
    time.sleep(0.001)
    for path in folder.iterdir():
        sock = unix_socket()
        with contextlib.suppress(OSError):
            sock.connect(str(path))
            print("name", path.name, flush=True)
            if mode == "relay":
                relay(path, sock)
            if mode == "silent":
                held.append(sock)
                time.sleep(0.01)
                continue
            sock.send(b"rsrs" + bytes([int(path.name[4:].split("-")[0])]) + SHARE)
            if take(sock):
                sock.send(os.urandom(32))
                take(sock)
        sock.close()
