"""The parts of the rsocket API that libc has no name for (tests/c/rsockets)."""

import subprocess

import pytest

from support.suites import Suite

SUITE = Suite("rsockets")


def tagged(tag):
    names = subprocess.check_output([SUITE.binary, "--list", tag], text=True).split()
    assert names
    return names


def test_without_rdma(host):
    SUITE.run(host, *tagged("tcp"), env=host.preload().env)


def test_over_rdma(rdma_host):
    with rdma_host.sending_rdma():
        SUITE.run(rdma_host, *tagged("rdma"), path="rdma", env=rdma_host.preload().env)


def test_keepalive_notices_a_host_that_has_vanished(rdma_host, rdma_peer, pytestconfig):
    if pytestconfig.getoption("rdma_address") or pytestconfig.getoption("rdma_device") != "rxe":
        pytest.skip("needs two Soft-RoCE guests: on iWARP the verdict takes as long as TCP's")
    port = rdma_host.free_port()
    env = rdma_host.preload(TEST_ADDRESS=rdma_host.address, TEST_PATH="rdma").env
    server = rdma_host.serve([SUITE.binary, "--role", "keepalive", port], port, env, rdma=True)
    hold = f"exec 3<>/dev/tcp/{rdma_host.address}/{port}; read -u 3"
    rdma_peer.start(["bash", "-c", hold], rdma_peer.preload(RSRS_CONNECT="rdma-first").env)
    server.wait_for_output("accepted")
    # Once its packets are misaddressed, the peer is as silent as a host without power.
    neighbour = [rdma_host.address, "dev", "eth0"]
    rdma_peer.run(["ip", "neighbour", "replace", *neighbour, "lladdr", "02:00:00:00:00:99"])
    try:
        server.finish()
    finally:
        rdma_peer.run(["ip", "neighbour", "delete", *neighbour])


def test_datagrams_on_a_device(rdma_host, pytestconfig):
    # iWARP has no unreliable datagrams, so there the UDP socket serves.
    path = "tcp" if pytestconfig.getoption("rdma_device") == "siw" else "rdma"
    for address in filter(None, (rdma_host.address, rdma_host.address6)):
        env = rdma_host.preload(TEST_ADDRESS=address).env
        SUITE.run(rdma_host, *tagged("datagram"), path=path, env=env)
