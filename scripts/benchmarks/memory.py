"""The resident memory that a server spends on each connection."""

import contextlib
import re
import resource
import socket
import time

from support.apps import iperf3, redis
from support.apps.result import number
from support.ends import Ends, Server

from .model import Sample
from .rig import Rig, tool

COLD_CONNECTIONS = 10_000


def cold(rig: Rig, preloaded: str) -> Sample:
    """The growth of an echo server, after a first connection has brought its code in."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with rig.ends(preloaded, RSRS_LOG="off") as ends, contextlib.ExitStack() as clients:
        port = ends.server.host.free_port()
        server = ends.server.serve([tool("echo"), "server", port], port)

        def grow(connections: int) -> float:
            for _ in range(connections):
                client = clients.enter_context(socket.create_connection((server.address, port)))
                assert client.send(b"x") == 1 and client.recv(1) == b"x"
            return number(r"Rss: +(\d+)", _read(server, "smaps_rollup")) * 1024

        before = grow(1)
        return Sample(bytes=(grow(COLD_CONNECTIONS) - before) / COLD_CONNECTIONS)


def _read(server: Server, name: str) -> str:
    return server.end.host.read(f"/proc/{server.process.pid}/{name}")


def _largest_lane(rig: Rig, ends: Ends, server: Server, load: list[object]) -> Sample:
    """Both ends share these pages. Each has about 1 KiB of its own besides."""
    client = ends.client.start(load)
    time.sleep(rig.seconds)
    lanes = re.findall(r"/memfd:rsrs \(deleted\)\n(?:.*\n)*?Rss: +(\d+)", _read(server, "smaps"))
    assert client.running and bool(lanes) == bool(ends.client.preload), client.describe()
    return Sample(bytes=max(map(int, lanes), default=0) * 1024)


def small_messages(rig: Rig, preloaded: str) -> Sample:
    """Requests and replies of about 1 KB."""
    with rig.ends(preloaded) as ends:
        server, value = redis.serve(ends.server), "x" * 1000
        load = redis.benchmark_command(server, "-c", 10, "-n", 10**9, "echo", value)
        return _largest_lane(rig, ends, server, load)


def bulk(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        server = iperf3.serve(ends.server)
        load: list[object] = ["iperf3", "-c", server.address, "-p", server.port, "-t", 1000]
        return _largest_lane(rig, ends, server, load)
