"""scenes.py SCENE ADDRESS [ARGUMENT...]: brings a connection into some state, and stays there.

It prints one line of JSON with its pid, the socket's descriptor, and what rsrs_socket_info() says.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import socket
import struct
import sys
import threading

HOOKED, LIBC = ctypes.CDLL(None), ctypes.CDLL("libc.so.6")
PATHS = ["tcp", "shm", "rdma"]
COUNTS = [f"{path}_{way}" for path in PATHS for way in ("sent", "received")]
COUNTS += ["sleeps", "gate_wakeups"]
BUSY = 400
CLONE_FILES = 0x400
SO_TIMESTAMP = 29
ADDRESS = sys.argv[2]
kept = []


def info(end):
    answer = ctypes.create_string_buffer(96)
    if HOOKED.rsrs_socket_info(end.fileno(), answer, ctypes.c_size_t(96)) != 0:
        return None
    path, reason, *counts = struct.unpack("I28s8Q", answer)
    named = dict(zip(COUNTS, counts, strict=True))
    return {"path": PATHS[path], "reason": reason.rstrip(b"\0").decode() or None, **named}


def listen(port=0):
    family = socket.AF_INET6 if ":" in ADDRESS else socket.AF_INET
    kept.append(socket.create_server((ADDRESS, int(port)), family=family))
    return kept[-1]


def connect(address):
    kept.append(socket.create_connection(address[:2]))
    return kept[-1]


def pair(listener=None):
    listener = listener or listen()
    client = connect(listener.getsockname())
    kept.append(listener.accept()[0])
    return client, kept[-1]


def exchange(client, server, rounds=1):
    for _ in range(rounds):
        for sender, receiver, message in (client, server, b"ping!"), (server, client, b"ok"):
            sender.sendall(message)
            assert receiver.recv(len(message), socket.MSG_WAITALL) == message


def fast_pair(listener=None):
    client, server = pair(listener)
    while not any(info(client)[f"{path}_received"] for path in PATHS[1:]):
        exchange(client, server)
    exchange(client, server, 20)
    return client, server


def send_alone(end, times=BUSY):
    for _ in range(times):
        end.send(b".")


def cold():
    client, server = pair()
    exchange(client, server, 3)
    return client


def busy(port=0):
    client, server = pair(listen(port))
    exchange(client, server, BUSY)
    return client


def fast():
    return fast_pair()[0]


def unused():
    """Made with no flag in its type, as fork mode demands."""
    client = socket.socket(fileno=HOOKED.socket(socket.AF_INET, socket.SOCK_STREAM, 0))
    client.connect(listen().getsockname())
    return client


def unaccepted():
    client = connect(listen().getsockname())
    send_alone(client)
    return client


def client_of(port):
    client = connect((ADDRESS, int(port)))
    for _ in range(BUSY):
        client.send(b".")
        assert client.recv(1) == b"."
    return client


def peer_demoted():
    client, server = fast_pair()
    server.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
    exchange(client, server)
    return client


def unsound_offer():
    client, _ = pair()
    send_alone(client, 130)
    first, second = sorted([client.getsockname()[1], client.getpeername()[1]])
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as caller:
        caller.connect(f"\0rsrs5 {ADDRESS}:{first} {ADDRESS}:{second}")
        caller.send(b"no segment")
        send_alone(client, 20)
    return client


def out_of_descriptors():
    client, server = pair()
    resource.setrlimit(resource.RLIMIT_NOFILE, (server.fileno() + 1,) * 2)
    exchange(client, server, BUSY)
    return client


def idle_child():
    client, _ = fast_pair()
    if os.fork() == 0:
        signal.pause()
    return client


def forked():
    """The parent keeps its lane until the child uses the socket."""
    client, server = fast_pair()
    if os.fork() == 0:
        client.send(b"!")
        signal.pause()
    assert server.recv(1) == b"!"
    return client


def own_descriptors():
    client, _ = fast_pair()
    thread = threading.Thread(target=HOOKED.unshare, args=[CLONE_FILES])
    thread.start()
    thread.join()
    return client


def unseen_write():
    client, server = pair()
    assert LIBC.write(client.fileno(), b"!", ctypes.c_size_t(1)) == 1 and server.recv(1) == b"!"
    exchange(client, server, BUSY)
    return client


def standard_input():
    client, _ = fast_pair()
    os.dup2(client.fileno(), 0)
    return client


def inherited():
    client, _ = fast_pair()
    client.set_inheritable(True)
    os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
    return client


def sent_away():
    client, _ = fast_pair()
    kept.append(socket.socketpair())
    socket.send_fds(kept[-1][0], [b"."], [client.fileno()])
    return client


def received():
    # A connection that is on TCP for good is not offered for adoption.
    kept.append(channel := socket.socketpair())
    with urgent() as client:
        socket.send_fds(channel[0], [b"."], [client.fileno()])
    return socket.socket(fileno=socket.recv_fds(channel[1], 1, 1)[1][0])


def urgent():
    client, _ = fast_pair()
    client.send(b"!", socket.MSG_OOB)
    return client


def timestamps():
    client, _ = fast_pair()
    client.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
    return client


def io_uring():
    client, _ = fast_pair()
    setup, register, register_files = ctypes.c_long(425), ctypes.c_long(427), 2
    ring = HOOKED.syscall(setup, 4, ctypes.create_string_buffer(120))
    assert HOOKED.syscall(register, ring, register_files, struct.pack("i", client.fileno()), 1) == 0
    return client


def seccomp():
    client, _ = fast_pair()
    allow_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000))
    program = struct.pack("HP", 1, ctypes.addressof(allow_all))
    no_new_privileges, set_seccomp, zero = 38, 22, ctypes.c_long(0)
    assert HOOKED.prctl(no_new_privileges, ctypes.c_long(1), zero, zero, zero) == 0
    assert HOOKED.prctl(set_seccomp, ctypes.c_long(2), program, zero, zero) == 0
    return client


def shut_down():
    client = cold()
    client.shutdown(socket.SHUT_WR)
    return client


def mapping(name):
    with open("/proc/self/maps") as maps:
        line = next(line for line in maps if name in line)
    start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
    return start, end - start


def corrupt_ring():
    client, _ = fast_pair()
    start, _ = mapping("/memfd:rsrs")
    # The high half of each direction's first word is the position of its tail.
    for tail in start + 128, start + 4 * 128:
        ctypes.c_uint32.from_address(tail + 4).value += 1 << 30
    with contextlib.suppress(ConnectionResetError):
        client.recv(100)
    return client


def datagram():
    end = socket.socket(fileno=HOOKED.rsocket(socket.AF_INET, socket.SOCK_DGRAM, 0))
    end.bind((ADDRESS, 0))
    end.sendto(b"hello", end.getsockname())
    assert end.recv(10) == b"hello"
    return end


def special_file():
    client, _ = fast_pair()
    with open("/proc/self/mem", "rb") as unreadable, contextlib.suppress(OSError):
        os.sendfile(client.fileno(), unreadable.fileno(), 0, 10)
    return client


def renamed(name):
    set_name = 15
    assert HOOKED.prctl(set_name, bytes.fromhex(name), 0, 0, 0) == 0
    return fast()


def renumbered():
    """The first descriptor's number goes to another connection, and a closed one's record too."""
    for end in fast_pair():
        end.close()
    client, _ = fast_pair()
    copy = client.dup()
    client.close()
    cold()
    return copy


def child_takes_over():
    """The child goes on with one connection, and the parent with another."""
    childs, parents = fast_pair(), fast_pair()
    closed, has_closed = os.pipe()
    is_child = os.fork() == 0
    own, other = (childs, parents) if is_child else (parents, childs)
    for end in other:
        end.close()
    os.close(has_closed)
    os.read(closed, 1)
    exchange(*own, 300 if is_child else 100)
    return own[0]


def many(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    listener = listen()
    for _ in range(int(count)):
        exchange(*pair(listener))
    return fast()


def scribbled(offset):
    """Fills its own statistics with noise, from that byte on."""
    client, _ = fast_pair()
    start, size = mapping("/SYSV")
    noise = bytearray(os.urandom(size))
    for record in range(16384, 16384 + 4096, 32):
        struct.pack_into("I", noise, record, record // 32 % 12)
    ctypes.memmove(start + int(offset), bytes(noise[int(offset) :]), size - int(offset))
    return client


def descriptors():
    """Prints the numbers that it can open, beside a busy connection."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 1000))
    exchange(*pair(), BUSY)
    numbers = []
    with contextlib.suppress(OSError):
        while True:
            numbers.append(os.open("/dev/null", os.O_RDONLY))
    print(sorted(numbers), flush=True)
    os._exit(0)


chosen = globals()[sys.argv[1]]
subject = chosen(*sys.argv[3 : 3 + chosen.__code__.co_argcount])
line = {"pid": os.getpid(), "fd": subject.fileno(), "info": info(subject)}
os.write(1, json.dumps(line).encode() + b"\n")
signal.pause()
