"""Whoever reads a connection that has moved to RDMA gets every byte, and no header."""

import re

import pytest

from support.ends import Ends
from support.network import changed
from support.promotion import LONG, SUITE, role
from support.suites import Suite

DIFFERENTIAL = Suite("differential")


def serve(ends, buffer_size=0):
    """Returns the settings with which a client finds the server."""
    address, port = ends.server.host.address, ends.server.host.free_port()
    ends.server.start(role("answering", address, port, buffer_size)).wait_for_output("listening")
    return {"TEST_PEER": address, "TEST_PEER_PORT": port, "TEST_HANG_SECONDS": 120}


def run_cases(ends, path):
    small = ["small_buffers_bound_what_a_send_accepts"]
    for cases, buffer_size in (SUITE.tagged("two-hosts"), 0), (small, 4096):
        env = serve(ends, buffer_size) | ends.client.env
        SUITE.run(ends.client.host, *cases, path=path, env=env, timeout=LONG)


@pytest.mark.root
@pytest.mark.parametrize("path", ["tcp", "shm"])
def test_cases_hold_on_one_host(host, path):
    run_cases(Ends.on(host, host, "both" if path == "shm" else "neither"), path)


def test_between_two_hosts(roce, guests, promoting):
    run_cases(promoting, "rdma")


def test_what_the_hooks_do_not_see(roce, rdma_host, full):
    env = rdma_host.preload(RSRS_TRANSPORTS="rdma", TEST_HANG_SECONDS=120).env
    cases = DIFFERENTIAL.tagged("recall")
    cases = cases if full else DIFFERENTIAL.share(cases, one_in=2)
    DIFFERENTIAL.run(rdma_host, *cases, path="rdma", env=env, timeout=LONG)


def test_a_new_firewall_rule_stops_a_busy_connection(roce, guests, promoting, full):
    host, settings = promoting.client.host, serve(promoting)
    env = settings | promoting.client.env | {"TEST_PATH": "rdma"}
    client = host.start(role("until_stalled"), env)
    client.wait_for_output("fast")
    rule = f"""nft 'add table ip test;
        add chain ip test in {{ type filter hook input priority 0; }};
        add rule ip test in tcp sport {settings["TEST_PEER_PORT"]} drop'; date +%s.%N >added"""
    with changed(host, rule, "nft delete table ip test"):
        stalled = float(re.search(r"stalled at (\S+)", client.finish())[1])
    delay = stalled - float(host.read("added"))
    print(f"the connection stopped after {delay:.2f} s")
    assert not full or delay < 2
