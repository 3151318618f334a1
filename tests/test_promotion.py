"""Busy TCP connections move to RDMA by themselves, and come back without losing a byte."""

import re
import signal
import sys
import time

import pytest

from support import programs
from support.apps import iperf3, nginx, postgres, redis
from support.ends import End, Ends
from support.suites import Suite

PROMOTION, DIFFERENTIAL = Suite("promotion"), Suite("differential")
SEQUENCES, STRESS = Suite("sequences"), Suite("stress")
TCP, SHM, RDMA = range(3)
NOBODY = 65534
LONG = 1800
# docs/promotion.md lists where a promoted connection differs from the kernel.
DIFFERENT = re.compile(r"sigkill|peer_was_killed|^set_is_(watched|nested)")


@pytest.fixture(autouse=True)
def needs_roce(pytestconfig):
    if pytestconfig.getoption("rdma_device") == "siw":
        pytest.skip("connections are not promoted on iWARP")


@pytest.fixture
def ends(rdma_host, rdma_peer):
    # Two guests need no settings. On one machine, shared memory would come first.
    is_one_machine = rdma_host.address == rdma_peer.address
    settings = {"RSRS_TRANSPORTS": "rdma"} if is_one_machine else {}
    return Ends.on(rdma_host, rdma_peer, "both", **settings)


@pytest.fixture
def guests(pytestconfig, ends):
    if pytestconfig.getoption("rdma_address"):
        pytest.skip("needs the two guests")
    return ends


def within_one_host(host, **settings):
    return host.preload(RSRS_TRANSPORTS="rdma", TEST_HANG_SECONDS=120, **settings).env


def role(name, *arguments):
    return [PROMOTION.binary, "--role", name, *arguments]


def serve_echo(end, connections, prefix=()):
    target = [end.host.address, end.host.free_port()]
    server = end.start([*prefix, *role("echo", *target, connections)])
    server.wait_for_output("listening")
    return server, target


def wait_for_path(client, path):
    seen = len(client.output)
    client.wait_until(lambda: f"path {path}" in client.output[seen:], f"path {path}")


def finish_steady(client):
    client.signal(signal.SIGUSR1)
    assert "verified" in client.finish()


def test_delivery_and_strangers(rdma_host):
    env = within_one_host(rdma_host)
    PROMOTION.run(rdma_host, *PROMOTION.cases, path="rdma", env=env, timeout=LONG)


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_differential(rdma_host, full, ipv6):
    cases = [case for case in DIFFERENTIAL.cases if not DIFFERENT.search(case)]
    env = within_one_host(rdma_host)
    if ipv6:
        env["TEST_ADDRESS"] = rdma_host.address6 or pytest.skip("see --rdma-address6")
    share = cases if full else cases[ipv6 * 12 :: 24]
    DIFFERENTIAL.run(rdma_host, *share, path="rdma", env=env, timeout=LONG)


def test_generated_sequences(rdma_host, full):
    env = within_one_host(rdma_host, RSRS_PROMOTE_AFTER=0, RSRS_LOG="warn")
    count = 1000 if full else 20
    output = SEQUENCES.run(
        rdma_host, "--role", "seeds", 0, count, path="rdma", env=env, timeout=LONG
    )
    assert int(re.search(r"fast path: (\d+) sequences", output)[1]) > 0


def test_threads_never_stall(rdma_host, full):
    env = within_one_host(rdma_host, RSRS_PROMOTE_AFTER=0, STRESS_ROUNDS=1000 if full else 50)
    cases = STRESS.cases if full else STRESS.cases[::8]
    STRESS.run(rdma_host, *cases, path="rdma", env=env, timeout=LONG)


@pytest.mark.parametrize("options", [[], ["--reverse"]], ids=["upload", "download"])
def test_iperf3(ends, full, options):
    size, share = (1024, 0.9) if full else (64, 0.1)
    sender = ends.server.host if options else ends.client.host
    with sender.sending_rdma(size=share * (size << 20)):
        iperf3.run(ends.client, iperf3.serve(ends.server), "--bytes", f"{size}M", *options)
    ends.assert_carried("rdma", share)


def test_redis_returns_to_rdma_after_a_save(ends, full):
    server, control = redis.serve(ends.server), End(ends.server.host)
    command = redis.benchmark_command(server, "-c", 2, "-n", 10**9, "incr", "counter")
    load = ends.client.start(command)

    def counter():
        return int(redis.cli(control, server, "get", "counter") or 0)

    def wait_for_promotions(count):
        def promotions():
            return sum(event.path == "rdma" for event in ends.server.log().events)

        load.wait_until(lambda: promotions() >= count, f"{count} promotions")

    wait_for_promotions(2)
    assert redis.cli(control, server, "bgsave") == "Background saving started"
    wait_for_promotions(4)
    server.process.wait_for_output("terminated with success")
    load.stop()
    before, requests = counter(), 50_000 if full else 2000
    ends.client.run(redis.benchmark_command(server, "-c", 1, "-n", requests, "incr", "other"), LONG)
    assert before > 0 and redis.cli(control, server, "get", "other") == str(requests)
    assert server.process.stop() == 0
    ends.client.log().assert_carried("rdma", 0.9 if full else 0.0)


def test_memcached(ends):
    host = ends.server.host
    port = host.free_port()
    ends.server.serve(["memcached", "-l", host.address, "-p", port, "-t", 4, "-u", "root"], port)
    client = [sys.executable, programs.PROGRAMS / "memcached_client.py", host.address, port]
    assert ends.client.run(client, LONG) == "verified\n"
    ends.client.log().assert_carried("rdma")


def test_nginx_workers_send_files(ends, full):
    host, (count, share) = ends.server.host, (2000, 0.9) if full else (150, 0.1)
    host.run(["sh", "-c", "head -c 200001 /dev/urandom >random && chmod 644 random"])
    server = nginx.serve(ends.server, workers=2)
    fetch = nginx.curl_command(nginx.url(server, f"random?[1-{count}]"))
    with host.sending_rdma(size=share * count * 200_001):
        copies = ends.client.run(["sh", "-c", '"$@" | cksum', "sh", *fetch], LONG)
    assert copies == host.run(["sh", "-c", f"yes random | head -{count} | xargs cat | cksum"])
    assert server.process.stop(signal.SIGQUIT) == 0
    ends.assert_carried("rdma", share)


def test_postgresql(ends, full):
    server, (count, share) = postgres.serve(ends.server), (1000, 0.9) if full else (100, 0.0)
    assert postgres.pgbench(ends.client, server, "-c", 2, "-t", count).operations == 2 * count
    books = "select sum(delta) = (select sum(abalance) from pgbench_accounts) from pgbench_history"
    assert postgres.query(ends.client, server, books) == "t"
    ends.client.log().assert_carried("rdma", share)


def test_a_transfer_survives_promotions_and_demotions(ends, full):
    server, target = serve_echo(ends.server, 1)
    cycles, size = (200, 100) if full else (10, 5)
    assert "verified" in ends.client.run(role("flap", *target, cycles, size), LONG)
    server.finish()
    assert sum(event.reason == "shared-after-fork" for event in ends.client.log().events) >= cycles


def test_one_epoll_set_serves_all_three_paths(guests):
    server, target = serve_echo(guests.server, 3)
    kinds = {RDMA: guests.client, SHM: guests.server, TCP: End(guests.client.host)}
    clients = {path: end.start(role("steady", *target)) for path, end in kinds.items()}
    for path, client in clients.items():
        wait_for_path(client, path)
    for client in clients.values():
        finish_steady(client)
    server.finish()
    used = [(it.bytes_on("rdma") > 0, it.bytes_on("shm") > 0) for it in guests.server.log().closed]
    assert sorted(used) == [(False, False), (False, True), (True, False)]


def test_many_connections_stay_inside_half_of_memlock(guests, full):
    def confined(end):
        host = end.host
        host.run(["install", "-m", "755", host.library, PROMOTION.binary, host.folder])
        host.run(["chmod", "-R", "a+rwX", "/dev/infiniband", host.folder])
        user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        preload = ["env", f"LD_PRELOAD={host.folder / host.library.name}", "RSRS_PROMOTE_AFTER=8"]
        return [
            "prlimit",
            f"--memlock={8 << 20}",
            "setpriv",
            *user,
            *preload,
            "./promotion",
            "--role",
        ]

    count, host = 500 if full else 40, guests.server.host
    target = [host.address, host.free_port()]
    server = host.start([*confined(guests.server), "echo", *target, count])
    server.wait_for_output("listening")
    crowd = [*confined(guests.client), "crowd", *target, count, 30, 12]
    output = guests.client.host.run(crowd, timeout=LONG)
    assert 12 <= int(re.search(r"(\d+) on RDMA", output)[1]) <= 16
    server.finish()


def test_a_transfer_survives_a_link_outage(guests, full):
    server, target = serve_echo(guests.server, 1)
    client, host = guests.client.start(role("steady", *target)), guests.client.host
    wait_for_path(client, RDMA)
    host.run(["tc", "qdisc", "add", "dev", "eth0", "root", "netem", "loss", "100%"])
    try:
        time.sleep(30 if full else 2)
    finally:
        host.run(["tc", "qdisc", "del", "dev", "eth0", "root"])
    wait_for_path(client, RDMA)
    finish_steady(client)
    server.finish()


def test_a_transfer_survives_the_removal_of_its_device(guests):
    server, target = serve_echo(guests.server, 1)
    client, host = guests.client.start(role("steady", *target)), guests.client.host
    wait_for_path(client, RDMA)
    host.run(["rdma", "link", "delete", "rdma0"])
    try:
        wait_for_path(client, TCP)
        finish_steady(client)
        server.finish()
    finally:
        host.run(["rdma", "link", "add", "rdma0", "type", "rxe", "netdev", "eth0"])
