"""Interoperation with rdma-core: its rstream verifies the data, on its rsockets or on ours."""

import pytest

from support.apps import rstream
from support.apps.rstream import Transfer
from support.ends import Ends
from support.parameters import one_for_each
from support.share import pick

KIB, MIB = 1 << 10, 1 << 20
TRANSFERS = {
    "1-byte": Transfer(size=1, count=500, iterations=2),
    "just-not-inline": Transfer(size=65, count=1, iterations=100),
    "odd-size": Transfer(size=4099, count=150, iterations=2),
    "1-mib": Transfer(size=MIB, count=2, iterations=2),
    "tiny-buffers": Transfer(size=1001, count=3, iterations=2, buffer=16),
    "odd-buffers": Transfer(size=64 * KIB + 1, count=2, iterations=1, buffer=1501),
}
MORE_SIZES = [2, 3, 63, 64, 255, 2047, 2048, 2049, 32769, 64 * KIB, 128 * KIB + 1, MIB - 1]
WRAP = 1 << 16
MODES = ["blocking", "async"]
PRELOADED = ["server", "client", "both"]

each_preloaded = pytest.mark.parametrize("preloaded", PRELOADED)
each_mode = pytest.mark.parametrize("mode", MODES)


def check_over_rdma(server, client, preloaded, transfer, *, packets=1, **options):
    """The log and the device agree that RDMA carried every byte."""
    ends, total = Ends.on(server, client, preloaded), transfer.size * transfer.messages
    with client.sending_rdma(total / 2, packets):
        rstream.run(ends, transfer, **options)
    ends.assert_carried("rdma", share=1.0)
    for end in (ends.server, ends.client):
        assert not end.preload or end.log().bytes_on("rdma") >= total


@pytest.mark.parametrize(("name", "preloaded"), one_for_each(TRANSFERS, PRELOADED))
def test_transfer(rdma_host, name, preloaded, full):
    for mode in MODES if full else [pick(MODES, name, turn=preloaded == "both")]:
        check_over_rdma(rdma_host, rdma_host, preloaded, TRANSFERS[name], mode=mode)


@each_preloaded
def test_retrying_without_a_wait(rdma_host, preloaded):
    check_over_rdma(rdma_host, rdma_host, preloaded, TRANSFERS["odd-size"], mode="nonblocking")


@each_preloaded
def test_sizes_around_the_limits(rdma_host, preloaded, full):
    for size in MORE_SIZES if full else [2047, MIB - 1]:
        check_over_rdma(rdma_host, rdma_host, preloaded, Transfer(size, count=3, iterations=2))


def test_past_the_wrap_of_the_16_bit_counters(rdma_host, full):
    # Our sender joins a burst into few messages, so only a ping-pong wraps its counters. That is
    # slow: without --full the unit tests cover it, and upstream's bursts wrap our receiver's.
    transfer = Transfer(1, 1, WRAP + 100) if full else Transfer(1, WRAP + 1000, 1)
    for preloaded in PRELOADED if full else ["server"]:
        check_over_rdma(rdma_host, rdma_host, preloaded, transfer, packets=2 * WRAP, timeout=900)


@pytest.fixture
def across_the_cable(pytestconfig, preloaded):
    """rdma-core's server closes while iWARP still holds the end of a burst, and so loses it."""
    loses_bursts = pytestconfig.getoption("rdma_device") == "siw" and preloaded == "client"
    return Transfer(size=4099, count=1, iterations=300) if loses_bursts else TRANSFERS["odd-size"]


@each_preloaded
@each_mode
def test_between_two_machines(rdma_host, rdma_peer, mode, preloaded, across_the_cable):
    check_over_rdma(rdma_host, rdma_peer, preloaded, across_the_cable, mode=mode)


@each_preloaded
def test_ipv6(rdma_host, rdma_peer, preloaded, across_the_cable):
    if not rdma_host.address6:
        pytest.skip("name the device's IPv6 address with --rdma-address6")
    check_over_rdma(rdma_host, rdma_peer, preloaded, across_the_cable, address=rdma_host.address6)


@each_mode
@pytest.mark.parametrize("name", TRANSFERS)
def test_fallback_without_a_device(host, name, mode):
    ends, transfer = Ends.on(host, host, "both"), TRANSFERS[name]
    rstream.run(ends, transfer, mode=mode, rdma=False)
    for log in (ends.server.log(), ends.client.log()):
        assert log.bytes_on("tcp") + log.bytes_on("shm") >= transfer.size * transfer.messages


def test_fallback_moves_to_shared_memory(host):
    ends = Ends.on(host, host, "both")
    rstream.run(ends, Transfer(size=64, count=1, iterations=20000), rdma=False)
    ends.assert_carried("shm")
