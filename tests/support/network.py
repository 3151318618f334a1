"""Faults of a guest's network, each for the length of a `with` block."""

import contextlib
from collections.abc import Iterator

from .host import Host

Change = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def changed(host: Host, change: str, undo: str) -> Iterator[None]:
    host.run(["sh", "-ec", change])
    try:
        yield
    finally:
        host.run(["sh", "-ec", undo])


def prepare(host: Host) -> None:
    """Comes before any traffic. The host refuses packets while its queue is exchanged, and
    Soft-RoCE sets up no more connections once one of its packets has been refused."""
    host.run(["tc", "qdisc", "add", "dev", "eth0", "root", "netem"])


def impaired(host: Host, netem: str) -> Change:
    change = "tc qdisc change dev eth0 root netem"
    return changed(host, f"{change} {netem}", f"{change} loss 0% delay 0ms reorder 0%")


@contextlib.contextmanager
def link_down(host: Host) -> Iterator[None]:
    """The host refuses packets meanwhile, so it gets a new RDMA device afterwards."""
    up = f"ip link set eth0 up; ip address add {host.address6}/64 dev eth0 nodad"
    with changed(host, "ip link set eth0 down", up):
        yield
    with without_device(host):
        pass


def without_device(host: Host, kind: str = "rxe") -> Change:
    return changed(host, "rdma link delete rdma0", f"rdma link add rdma0 type {kind} netdev eth0")


def dropping_rdma(host: Host) -> Change:
    """RoCE packets to the host vanish, and all others pass."""
    drop = """ip rule add pref 2 lookup local; ip rule del pref 0
        ip rule add pref 1 iif eth0 ipproto udp dport 4791 blackhole"""
    undo = "ip rule add pref 0 lookup local; ip rule del pref 1; ip rule del pref 2"
    return changed(host, drop, undo)
