"""Promotion on networks that are long, uneven or stacked, with default settings."""

import time
from contextlib import ExitStack, contextmanager

import pytest

from support.network import changed, dropping_rdma, impaired, without_device
from support.promotion import RDMA, TCP, Echo, Sink, Steady, role

pytestmark = pytest.mark.usefixtures("roce", "guests")


def reason(code):
    return f"reason={code}"


def with_sysctl(host, name, value):
    usual = host.run(["sysctl", "-n", name]).strip()
    return changed(host, f"sysctl -qw {name}='{value}'", f"sysctl -qw {name}='{usual}'")


@contextmanager
def long_path(promoting, *setting):
    with ExitStack() as changes:
        for host in promoting.client.host, promoting.server.host:
            changes.enter_context(impaired(host, "delay 15ms"))
            changes.enter_context(with_sysctl(host, *setting))
        yield


def test_the_window_grows_on_a_long_path_and_shrinks_when_idle(promoting):
    with long_path(promoting, "net.core.wmem_max", 4 << 20):
        server = Echo(promoting.server)
        assert "verified" in promoting.client.run(role("grow", *server.target), 240)
        server.process.finish()


def test_a_flow_whose_window_cannot_grow_goes_back_to_tcp(promoting):
    """This send buffer is just too small for a second window to be recalled into it."""
    with long_path(promoting, "net.ipv4.tcp_wmem", "4096 16384 480000"):
        server = Sink(promoting.server)
        sent = promoting.client.run(role("outrun", *server.target), 120)
        assert sent.replace("sent", "verified") in server.process.finish()


@pytest.mark.parametrize("where", ["server", "client"])
def test_unequal_mtus_cause_no_flapping(promoting, full, where):
    host = getattr(promoting, where).host
    with changed(host, "ip link set eth0 mtu 1500", "ip link set eth0 mtu 9000"):
        client = Steady(promoting.client, Echo(promoting.server))
        end, longest_gap = time.monotonic() + (50 if full else 3), 0
        while (start := time.monotonic()) < end:
            client.wait_for_progress()
            longest_gap = max(longest_gap, time.monotonic() - start)
        promotions = sum(event.path == "rdma" for event in promoting.client.log().events)
        print(f"{promotions} promotions, at most {longest_gap:.2f} s without progress")
        # A dialler with the smaller MTU makes a link that works.
        expected = f"path {RDMA} reason=\n" if where == "server" else reason("rdma-mtu")
        client.process.wait_for_output(expected)
        client.finish()
    assert promotions <= (where == "server")


def test_links_that_keep_failing_are_tried_more_rarely(promoting):
    client = Steady(promoting.client, Echo(promoting.server))
    for _ in range(2):
        client.wait_for(RDMA)
        with dropping_rdma(promoting.server.host):
            client.wait_for(TCP)
    logs = promoting.client.log().text + promoting.server.log().text
    assert reason("rdma-unstable") in logs
    client.finish()


def bonded(host, number):
    """The guests have one cable, so two VLANs on it are the bond's ports."""
    add = f"""ip link add bond0 type bond mode active-backup
        for id in 10 20; do
            ip link add link eth0 name port$id type vlan id $id; ip link set port$id master bond0
        done
        ip link set bond0 mtu 4500 up
        ip link add link bond0 name stacked type vlan id 30; ip link set stacked up
        ip address add 203.0.113.{number}/24 dev stacked
        rdma link add rdma1 type rxe netdev bond0"""
    undo = "rdma link delete rdma1; for it in bond0 port10 port20; do ip link delete $it; done"
    return changed(host, add, undo)


def test_a_vlan_over_a_bond_is_accelerated_and_survives_a_failover(promoting):
    hosts = promoting.server.host, promoting.client.host
    with ExitStack() as changes:
        for number, host in enumerate(hosts, 1):
            changes.enter_context(without_device(host))
            changes.enter_context(bonded(host, number))
        server = Echo(promoting.server, address="203.0.113.1")
        client = Steady(promoting.client, server)
        for port in "port20", "port10":
            client.wait_for(RDMA)
            for host in hosts:
                host.run(["ip", "link", "set", "bond0", "type", "bond", "active_slave", port])
            client.wait_for_progress()
        client.wait_for(RDMA)
        client.finish()
        server.process.finish()
