"""A connection that began on TCP carries on wherever TCP would, whatever happens to RDMA."""

import re
import time

import pytest

from support.ends import End
from support.network import (
    changed,
    dropping_rdma,
    impaired,
    link_down,
    without_device,
)
from support.promotion import LONG, RDMA, TCP, Echo, Sink, Steady
from support.suites import Suite

FAULTS = Suite("faults")

pytestmark = pytest.mark.usefixtures("roce", "guests")


@pytest.fixture
def transfer(promoting):
    """On RDMA at the start. At the end every byte has come back, and the server succeeds."""
    server = Echo(promoting.server)
    client = Steady(promoting.client, server)
    client.wait_for(RDMA)
    yield client
    client.finish()
    server.process.finish()


def test_loss_delay_and_reordering(rdma_host, rdma_peer, transfer, full):
    netem = "loss 1% delay 1ms reorder 2%"
    with impaired(rdma_host, netem), impaired(rdma_peer, netem):
        for _ in range(40 if full else 3):
            transfer.wait_for(RDMA)


def test_an_outage_of_the_cable(rdma_host, rdma_peer, transfer, full):
    with impaired(rdma_host, "loss 100%"), impaired(rdma_peer, "loss 100%"):
        time.sleep(30 if full else 1)
    for _ in range(3):
        transfer.wait_for(RDMA)


def test_a_link_goes_down_and_up(rdma_peer, transfer, full):
    with link_down(rdma_peer):
        time.sleep(30 if full else 1)
    transfer.wait_for(RDMA)


def test_a_fabric_that_begins_to_drop_rdma_but_passes_tcp(rdma_host, transfer):
    with dropping_rdma(rdma_host):
        for _ in range(3):
            transfer.wait_for_progress()


@pytest.mark.parametrize("where", ["server", "client"])
@pytest.mark.parametrize("service", [Echo, Sink])
def test_a_link_that_is_cut_while_idle_ends_and_is_replaced(promoting, service, where):
    """It has no run then, so no recall goes unanswered. Only the devices can notice."""
    server = service(promoting.server)
    client = Steady(promoting.client, server)
    client.wait_for(RDMA)
    client.rest()
    # A run ends 200 ms after its last byte, and nothing shows that.
    time.sleep(1)
    with dropping_rdma(getattr(promoting, where).host):
        client.resume()
        client.wait_for(TCP)
    client.wait_for(RDMA)
    client.finish()
    server.process.finish()
    # The end whose device gives up first knows why. The other may only hear that it has left.
    logs = promoting.client.log(), promoting.server.log()
    demotions = [next(event for event in log.events if event.path == "tcp") for log in logs]
    assert "rdma-unreachable" in [event.fields["reason"] for event in demotions]


@pytest.mark.parametrize("where", ["server", "client"])
def test_a_device_is_removed_and_comes_back(promoting, transfer, where, full):
    with without_device(getattr(promoting, where).host):
        for _ in range(3):
            transfer.wait_for_progress()
        time.sleep(30 if full else 0)
    start = time.monotonic()
    transfer.wait_for(RDMA)
    print(f"back on RDMA after {time.monotonic() - start:.1f} s")


def test_a_device_appears_later(promoting):
    with without_device(promoting.client.host):
        client = Steady(promoting.client, Echo(promoting.server))
        client.wait_for(TCP, "peer-not-local")
    client.wait_for(RDMA)
    client.finish()


def test_an_address_without_a_device(promoting):
    host = promoting.client.host
    add = (
        "ip link add bare type dummy; ip address add 198.51.100.2/24 dev bare; ip link set bare up"
    )
    with changed(host, add, "ip link delete bare"):
        end = End(host, host.preload(RSRS_TRANSPORTS="rdma"))
        client = Steady(end, Echo(end, address="198.51.100.2"))
        client.wait_for(TCP, "rdma-unreachable")
        client.finish()


def test_a_peer_that_loses_power_is_a_timeout_as_on_tcp(promoting):
    patience = ["env", "TEST_USER_TIMEOUT_MS=2000"]
    client = Steady(promoting.client, Echo(promoting.server), patience)
    client.wait_for(RDMA)
    with impaired(promoting.server.host, "loss 100%"):
        assert client.process.wait() != 0
    assert "ETIMEDOUT" in client.process.output


def test_tcp_stays_in_use_so_that_firewalls_remember_it(promoting, transfer):
    def segments():
        report = promoting.client.host.run(["ss", "-Hti", "dst", promoting.server.host.address])
        return re.findall(r"data_segs_out:(\d+)", report)

    transfer.wait_for(RDMA)
    before = segments()
    transfer.process.wait_until(lambda: segments() != before, "another TCP segment")
    transfer.wait_for(RDMA)


def test_dying_peers(rdma_host, full):
    settings = {"RSRS_TRANSPORTS": "rdma", "RSRS_PROMOTE_AFTER": 4, "TEST_HANG_SECONDS": LONG}
    env = rdma_host.preload(TEST_KILLS=200 if full else 8, **settings).env
    for case in FAULTS.tagged("dying") if full else ["killed_at_random_moments"]:
        # A promotion has some 1,400 steps at each end, and each takes an emulated guest seconds.
        stride = {"TEST_STEP_STRIDE": 29 if case.endswith("_of_promotion") else 1}
        print(FAULTS.run(rdma_host, case, path="rdma", env=env | stride, timeout=2 * LONG))
