"""The RDMA layer with bad peers, without resources and on a failing fabric (tests/c/fabric)."""

import re
import signal

import pytest

from support import network
from support.network import changed, dropping_rdma, impaired, link_down
from support.suites import Suite

SUITE = Suite("fabric")
# Without promotion, a connection that has fallen back stays on TCP.
DIRECT = {"RSRS_CONNECT": "rdma-first", "RSRS_PROMOTE_AFTER": 10**9}
PROMOTED = {"RSRS_TRANSPORTS": "rdma", "RSRS_PROMOTE_AFTER": 0}


def run_tagged(host, tag, **settings):
    cases = SUITE.tagged(tag)
    env = host.preload(TEST_HANG_SECONDS=200, **settings).env
    return SUITE.run(host, *cases, path="rdma", env=env, timeout=1800)


def test_bad_peers(rdma_host, roce):
    run_tagged(rdma_host, "rogue", **DIRECT)


def test_last_bytes_arrive(rdma_host):
    run_tagged(rdma_host, "last-bytes", **DIRECT)


def test_pool(rdma_host, guests):
    rdma_host.run(["chmod", "-R", "a+rwX", "/dev/infiniband"])
    run_tagged(rdma_host, "pool", **DIRECT)


@pytest.mark.parametrize(
    "settings", [pytest.param(DIRECT, marks=pytest.mark.full), PROMOTED], ids=["direct", "promoted"]
)
def test_starvation(rdma_host, roce, guests, settings):
    rdma_host.run(["chmod", "-R", "a+rwX", "/dev/infiniband"])
    output = run_tagged(rdma_host, "starvation", **settings)
    print(output)
    assert re.findall(r"(\w+): not needed", output) == []


@pytest.fixture
def without_device(pytestconfig):
    return lambda host: network.without_device(host, pytestconfig.getoption("rdma_device"))


class Transfers:
    """A client that makes one verified transfer after another to an echo server."""

    def __init__(self, server, client, patience=100):
        port, role = server.free_port(), [SUITE.binary, "--role"]
        self.server = server.start([*role, "mirror", port], server.preload(**DIRECT).env)
        self.server.wait_for_output("listening")
        command = [*role, "driver", server.address, port, patience]
        self.client = client.start(command, client.preload(**DIRECT).env)
        self.client.wait_for_output("ready")
        self.ends = 0

    def next_line(self):
        seen = len(self.client.output)
        self.client.wait_until(lambda: "\n" in self.client.output[seen:], "another line")
        return self.client.output.splitlines()[-1]

    def start(self, path):
        self.client.signal(signal.SIGUSR1)
        assert self.next_line() == f"on {path}"

    def outcome(self):
        self.ends += 1
        self.client.wait_until(lambda: self.client.output.count("ended") == self.ends, "the end")
        return self.client.output.split()[-1]

    def finish(self):
        self.client.signal(signal.SIGUSR1)
        assert self.outcome() == "cleanly"


def test_loss_delay_and_reordering(rdma_host, rdma_peer, guests, full):
    transfers, netem = Transfers(rdma_host, rdma_peer), "loss 1% delay 1ms reorder 2%"
    transfers.start("rdma")
    with impaired(rdma_host, netem), impaired(rdma_peer, netem):
        for _ in range(8 if full else 1):
            assert transfers.next_line() == "on rdma"
        transfers.finish()


def test_link_down_and_up(rdma_host, rdma_peer, roce, guests):
    """On iWARP, noticing a dead peer takes as long as it does on TCP."""
    transfers = Transfers(rdma_host, rdma_peer, patience=5)
    # A new device numbers its queue pairs afresh. So the last connect gets the number of the
    # broken connection, which the server's kernel still knows, and rejects as stale.
    with network.without_device(rdma_peer):
        pass
    transfers.start("rdma")
    with link_down(rdma_peer):
        assert transfers.outcome() in ("ECONNRESET", "ETIMEDOUT")
    # A link carries packets only a while after it is set up, and a first connect waits just 2 s.
    knock = f"socat -u /dev/null TCP:{rdma_host.address}:{rdma_host.free_port()} || true"
    assert "refused" in rdma_peer.run(["sh", "-c", knock])
    Transfers(rdma_host, rdma_peer).start("rdma")


def test_a_device_comes_and_goes_at_the_client(rdma_host, rdma_peer, roce, guests, without_device):
    with without_device(rdma_peer):
        transfers = Transfers(rdma_host, rdma_peer)
        transfers.start("tcp")
        transfers.finish()
    transfers.start("rdma")
    with without_device(rdma_peer):
        assert transfers.outcome() == "ECONNRESET"
    # The old server may never learn that its connection has ended.
    port = transfers.server.command.split()[-1]
    transfers.server.stop()
    env = rdma_host.preload(**DIRECT).env
    rdma_host.serve([SUITE.binary, "--role", "mirror", port], int(port), env, rdma=True)
    transfers.start("rdma")
    transfers.finish()


def test_a_device_removed_between_connections_is_let_go(rdma_host, rdma_peer, roce, guests):
    transfers = Transfers(rdma_host, rdma_peer)
    transfers.start("rdma")
    transfers.finish()
    client = transfers.client
    threads = ["sh", "-c", f"cat /proc/{client.pid}/task/*/comm || true"]
    client.wait_until(lambda: "rsrs-rdma" not in rdma_peer.run(threads), "the thread's end")
    with network.without_device(rdma_peer):
        transfers.start("tcp")
        transfers.finish()
    transfers.start("rdma")
    transfers.finish()


@pytest.mark.parametrize("busy", [True, False], ids=["in-mid-transfer", "after-a-transfer"])
def test_a_server_lets_go_of_its_device(rdma_host, rdma_peer, roce, guests, without_device, busy):
    transfers = Transfers(rdma_host, rdma_peer, patience=5)
    transfers.start("rdma")
    if not busy:
        transfers.finish()
    with without_device(rdma_host):
        if busy:
            transfers.server.wait_for_output("ended ECONNRESET")
            assert transfers.outcome() in ("ECONNRESET", "ETIMEDOUT")
    transfers.start("rdma")
    transfers.finish()


def test_a_peer_that_loses_power_in_mid_transfer(rdma_host, rdma_peer, roce, guests):
    transfers = Transfers(rdma_host, rdma_peer, patience=5)
    transfers.start("rdma")
    with impaired(rdma_host, "loss 100%"):
        assert transfers.outcome() in ("ECONNRESET", "ETIMEDOUT")


def test_a_fabric_that_drops_rdma_but_passes_tcp(rdma_host, rdma_peer, roce, guests):
    with dropping_rdma(rdma_host):
        transfers = Transfers(rdma_host, rdma_peer)
        transfers.start("tcp")
        transfers.finish()


def test_a_silent_host_holds_up_no_other_connect(rdma_host, guests):
    silent = "192.0.2.99"
    add = f"ip neighbour add {silent} dev eth0 lladdr 02:00:00:00:00:99"
    with changed(rdma_host, add, f"ip neighbour delete {silent} dev eth0"):
        settings = {"TEST_SILENT_ADDRESS": silent, "TEST_PORT": rdma_host.free_port(), **DIRECT}
        env = rdma_host.preload(TEST_HANG_SECONDS=60, **settings).env
        SUITE.run(rdma_host, "a_silent_host_holds_up_no_other_connect", path="rdma", env=env)
