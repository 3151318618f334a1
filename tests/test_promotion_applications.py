"""Unmodified programs between two machines, with no settings. Long runs are 90% on RDMA."""

import signal
import sys

import pytest

from support import programs
from support.apps import iperf3, nginx, postgres, redis
from support.ends import End
from support.promotion import LONG

pytestmark = pytest.mark.usefixtures("roce")


@pytest.fixture
def share(full):
    """A short run spends much of its time before the promotion."""
    return 0.9 if full else 0.0


@pytest.fixture
def ends(promoting):
    yield promoting
    print(f"{promoting.client.log().share('rdma'):.1%} of the client's bytes were on RDMA")


@pytest.mark.parametrize("options", [[], ["--reverse"]], ids=["upload", "download"])
def test_iperf3(ends, full, share, options):
    # The transfer must outlast the handshake, which can take two seconds in a starved guest.
    size = 256 if full else 64
    sender = ends.server.host if options else ends.client.host
    with sender.sending_rdma(size=share * (size << 20)):
        iperf3.run(ends.client, iperf3.serve(ends.server), "--bytes", f"{size}M", *options)
    ends.assert_carried("rdma", share)


def test_redis(ends, full, share):
    server, requests = redis.serve(ends.server), 8000 if full else 1000
    load = redis.benchmark_command(server, "-c", 2, "-n", requests, "incr", "counter")
    with ends.client.host.sending_rdma(packets=max(1, share * requests)):
        ends.client.run(load, LONG)
    assert redis.cli(End(ends.server.host), server, "get", "counter") == str(requests)
    ends.assert_carried("rdma", share)


def test_redis_returns_to_rdma_after_a_save(ends):
    server, control = redis.serve(ends.server), End(ends.server.host)
    load = ends.client.start(redis.benchmark_command(server, "-c", 1, "-n", 10**9, "incr", "n"))

    def paths():
        return [it.path for it in ends.server.log().events if it.kind == "connection"]

    def is_back():
        since = paths()[before:]
        return "tcp" in since and since[-1] == "rdma"

    # A starved guest can lose its link at any time, so the save need not be the only cause.
    load.wait_until(lambda: "rdma" in paths(), "the promotion")
    before = paths().index("rdma")
    assert redis.cli(control, server, "bgsave") == "Background saving started"
    server.process.wait_for_output("terminated with success")
    load.wait_until(is_back, "the return to RDMA")
    assert load.running and int(redis.cli(control, server, "get", "n")) > 0


def test_memcached(ends, full, share):
    host, port = ends.server.host, ends.server.host.free_port()
    ends.server.serve(["memcached", "-l", host.address, "-p", port, "-t", 4, "-u", "root"], port)
    client = [sys.executable, programs.PROGRAMS / "memcached_client.py", host.address, port]
    threads, rounds = (2, 2500) if full else (2, 250)
    # A value has 14 KB on average.
    with host.sending_rdma(size=share * threads * rounds * 14_000):
        assert ends.client.run([*client, threads, rounds], LONG) == "verified\n"
    ends.assert_carried("rdma", share)


def test_nginx_workers_send_files(ends, full, share):
    host, count = ends.server.host, 1000 if full else 100
    host.run(["sh", "-c", "head -c 200001 /dev/urandom >random && chmod 644 random"])
    server = nginx.serve(ends.server, workers=2)
    fetch = nginx.curl_command(nginx.url(server, f"random?[1-{count}]"))
    with host.sending_rdma(size=share * count * 200_001):
        copies = ends.client.run(["sh", "-c", '"$@" | cksum', "sh", *fetch], LONG)
    assert copies == host.run(["sh", "-c", f"yes random | head -{count} | xargs cat | cksum"])
    assert server.process.stop(signal.SIGQUIT) == 0
    ends.assert_carried("rdma", share)


@pytest.mark.full
def test_postgresql(ends, full, share):
    server, count = postgres.serve(ends.server), 500 if full else 100
    # A transaction takes seven round trips.
    with ends.client.host.sending_rdma(packets=max(1, share * 2 * count * 7)):
        assert postgres.pgbench(ends.client, server, "-c", 2, "-t", count).operations == 2 * count
    books = "select sum(delta) = (select sum(abalance) from pgbench_accounts) from pgbench_history"
    assert postgres.query(ends.client, server, books) == "t"
    ends.client.log().assert_carried("rdma", share)
