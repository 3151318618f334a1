"""Busy TCP connections move to RDMA by themselves, and behave as they did before."""

import re
import signal
import time

import pytest

from support.ends import End
from support.network import changed
from support.promotion import LONG, RDMA, SHM, SUITE, TCP, Echo, Steady, role
from support.share import failed_seeds
from support.suites import Suite

DIFFERENTIAL, SEQUENCES, STRESS = Suite("differential"), Suite("sequences"), Suite("stress")
NOBODY = 65534
SECOND_ADDRESS = "198.51.100.1"

pytestmark = pytest.mark.usefixtures("roce")


def within_one_host(host, **settings):
    return host.preload(RSRS_TRANSPORTS="rdma", TEST_HANG_SECONDS=120, **settings).env


def test_delivery_choice_and_strangers(rdma_host, guests):
    SUITE.run(rdma_host, *SUITE.cases, path="rdma", env=within_one_host(rdma_host), timeout=LONG)


@pytest.mark.parametrize(
    "ipv6", [False, pytest.param(True, marks=pytest.mark.full)], ids=["ipv4", "ipv6"]
)
def test_differential(rdma_host, full, ipv6):
    env = within_one_host(rdma_host)
    if ipv6:
        env["TEST_ADDRESS"] = rdma_host.address6 or pytest.skip("see --rdma-address6")
    cases = DIFFERENTIAL.cases
    cases = cases if full else DIFFERENTIAL.share(cases, one_in=23, turn=ipv6)
    DIFFERENTIAL.run(rdma_host, *cases, path="rdma", env=env, timeout=LONG)


def test_generated_sequences(rdma_host, full):
    env = within_one_host(rdma_host, RSRS_PROMOTE_AFTER=0, RSRS_LOG="warn")
    seeds = ["--role", "seeds", 0, 1000 if full else 20]
    output = SEQUENCES.run(rdma_host, *seeds, path="rdma", env=env, timeout=LONG)
    assert int(re.search(r"fast path: (\d+) sequences", output)[1]) > 0


@pytest.mark.parametrize("seed", failed_seeds())
def test_seed_that_has_failed(rdma_host, seed):
    env = within_one_host(rdma_host, RSRS_PROMOTE_AFTER=0)
    sequence = SEQUENCES.run(rdma_host, "--role", "print", seed)
    SEQUENCES.run(
        rdma_host, "--role", "replay", sequence.strip(), path="rdma", env=env, timeout=LONG
    )


def test_named_sequences(rdma_host):
    env = within_one_host(rdma_host, RSRS_PROMOTE_AFTER=0)
    SEQUENCES.run(rdma_host, *SEQUENCES.cases, path="rdma", env=env, timeout=LONG)


@pytest.mark.parametrize("gate", [pytest.param("always", marks=pytest.mark.full), "shared"])
def test_threads_never_stall(rdma_host, full, gate):
    settings = {"RSRS_GATE": gate, "STRESS_ROUNDS": 100 if full else 50}
    env = within_one_host(rdma_host, RSRS_PROMOTE_AFTER=0, **settings)
    cases = STRESS.cases if full else STRESS.share(STRESS.cases, one_in=8, turn=gate == "shared")
    STRESS.run(rdma_host, *cases, path="rdma", env=env, timeout=LONG)


def ephemeral_ports(host, first, last):
    setting = "/proc/sys/net/ipv4/ip_local_port_range"
    usual = " ".join(host.run(["cat", setting]).split())
    return changed(host, f"echo {first} {last} >{setting}", f"echo {usual} >{setting}")


def test_links_leave_the_ports_of_later_connections_free(rdma_host):
    """Sixteen connections among 64 ports, so that a port picked blindly is soon in the way."""
    env = within_one_host(rdma_host, RSRS_PROMOTE_AFTER=0, STRESS_ROUNDS=50)
    with ephemeral_ports(rdma_host, 62000, 62063):
        STRESS.run(rdma_host, "crowd_poll", "crowd_epoll_level", path="rdma", env=env, timeout=LONG)


def test_a_dialler_spares_its_own_hosts_ports_whatever_the_peer_uses(promoting, guests):
    host = promoting.server.host
    with ephemeral_ports(host, 62001, 62064), ephemeral_ports(promoting.client.host, 62000, 62063):
        client = Steady(promoting.client, Echo(promoting.server))
        client.wait_for(RDMA)
        links = host.run(["rdma", "resource", "show", "cm_id"])
        client.finish()
    ports = re.findall(r"src-addr \S+:(\d+) dst-addr \S+:62\d{3} ", links)
    assert {int(port) % 2 for port in ports} == {0}, links


def test_a_transfer_survives_promotions_and_demotions(promoting, full):
    server = Echo(promoting.server)
    cycles, size = (200, 100) if full else (10, 5)
    assert "verified" in promoting.client.run(role("flap", *server.target, cycles, size), LONG)
    server.process.finish()
    events = promoting.client.log().events
    assert sum(event.reason == "shared-after-fork" for event in events) >= cycles


def test_one_epoll_set_serves_all_three_paths(promoting, guests):
    server = Echo(promoting.server, 3)
    local = End(promoting.server.host, promoting.server.host.preload())
    kinds = {RDMA: promoting.client, SHM: local, TCP: End(promoting.client.host)}
    clients = {path: Steady(end, server) for path, end in kinds.items()}
    for path, client in [*clients.items()] * 2:
        client.wait_for(path)
    for client in clients.values():
        client.finish()
    server.process.finish()
    closed = promoting.server.log().closed
    used = sorted((it.bytes_on("rdma") > 0, it.bytes_on("shm") > 0) for it in closed)
    assert used == [(False, False), (False, True), (True, False)]


def test_a_host_without_the_library_is_dialled_only_a_few_times(rdma_host, rdma_peer, guests):
    preloaded = End(rdma_host, rdma_host.preload(RSRS_LOG="debug", RSRS_PROMOTE_AFTER=4))
    server, start = Echo(preloaded, 60), time.monotonic()
    assert "0 on RDMA" in End(rdma_peer).run(role("crowd", *server.target, 60, 40, 0))
    server.process.finish()
    # The quota is 16 dials, and one comes back every two seconds.
    assert 1 <= preloaded.log().text.count("no RDMA link") <= 16 + (time.monotonic() - start) / 2


def test_a_server_without_the_library_sees_only_the_clients_bytes(promoting, guests):
    server = Echo(End(promoting.server.host))
    client = Steady(promoting.client, server)
    for _ in range(5):
        client.wait_for(TCP, "no-peer-library")
    client.finish()
    server.process.finish()


@pytest.mark.parametrize(
    ("server_has", "client_has"),
    [("TEST_CLASS", None), (None, "TEST_CLASS"), ("TEST_CLASS", "RSRS_RDMA_TOS")],
    ids=["servers-option", "clients-option", "both"],
)
def test_the_traffic_class_holds_both_ways(rdma_host, rdma_peer, guests, server_has, client_has):
    server_end, client_end = (
        End(host, host.preload(**({name: 104} if name else {})))
        for host, name in ((rdma_host, server_has), (rdma_peer, client_has))
    )
    client = Steady(client_end, Echo(server_end))
    client.wait_for(RDMA)
    assert rdma_host.run(role("classes", rdma_host.address)).split() == ["104", "104"]
    client.finish()


def test_a_change_of_the_traffic_class_is_followed(rdma_host, rdma_peer, guests):
    client_end = End(rdma_peer, rdma_peer.preload(TEST_CLASS=104, TEST_NEXT_CLASS=32))
    client = Steady(client_end, Echo(End(rdma_host, rdma_host.preload())))
    client.wait_for(RDMA)
    client.process.signal(signal.SIGHUP)
    client.process.wait_for_output("changed")
    client.wait_for(RDMA)
    assert rdma_host.run(role("classes", rdma_host.address)).split() == ["32", "32"]
    client.finish()


def test_a_direct_server_sends_in_its_own_traffic_class(rdma_host, rdma_peer, guests):
    server_end, client_end = (
        End(host, host.preload(RSRS_CONNECT="rdma-first", RSRS_RDMA_TOS=tos))
        for host, tos in ((rdma_host, 106), (rdma_peer, 32))
    )
    client = Steady(client_end, Echo(server_end))
    client.wait_for(RDMA)
    assert rdma_host.run(role("classes", rdma_host.address)).split() == ["104", "32"]
    client.finish()


def second_device(host):
    add = f"""ip link add second type dummy; ip address add {SECOND_ADDRESS}/24 dev second
        ip link set second up; rdma link add rdma1 type rxe netdev second"""
    return changed(host, add, "rdma link delete rdma1; ip link delete second")


def test_each_connection_uses_the_device_of_its_address(rdma_host, guests):
    counter = "/sys/class/infiniband/{}/ports/1/hw_counters/rdma_recvs"
    with second_device(rdma_host):
        before = int(rdma_host.read(counter.format("rdma0")))
        roles = ["--role", "devices", rdma_host.address, SECOND_ADDRESS]
        SUITE.run(rdma_host, *roles, path="rdma", env=within_one_host(rdma_host))
        assert int(rdma_host.read(counter.format("rdma0"))) > before
        assert int(rdma_host.read(counter.format("rdma1"))) > 0
        SUITE.run(rdma_host, "--role", "one_device", path="rdma", env=within_one_host(rdma_host))


def test_only_the_programs_threads_open_descriptors(rdma_host, guests):
    """Any other thread would take the lowest free number from under the program, if only briefly.
    A verb opens its descriptor in an ioctl, so that shows by its move to a high number."""
    opening = "open,openat,socket,socketpair,eventfd2,epoll_create1,memfd_create,pidfd_open,dup"
    calls = f"trace={opening},fcntl,close"
    tracer = ["strace", "--seccomp-bpf", "-f", "-Y", "-o", "trace", "-e", calls]
    settings = {"TEST_PATH": "rdma", "TEST_ADDRESS": rdma_host.address}
    loader = ["env", *(f"{name}={value}" for name, value in within_one_host(rdma_host).items())]
    program = rdma_host.start([*tracer, *loader, *role("late_device", SECOND_ADDRESS)], settings)
    program.wait_for_output("promoted")
    with second_device(rdma_host):
        rdma_host.write("device-is-there", "")
        program.finish()
    ours = re.findall(r"<rsrs-\w+> (\w+\(.*)", rdma_host.read("trace"))
    assert ours, "the trace does not name our threads"
    harmless = r"close\(|fcntl\((\d+, F_SETLK|\d{3,}, (F_DUPFD_CLOEXEC, \d{3,}|(?!F_DUPFD)))"
    assert [call for call in ours if not re.match(harmless, call)] == []


def test_many_connections_stay_inside_half_of_memlock(rdma_host, rdma_peer, guests, full):
    def confined(host):
        host.run(["install", "-m", "755", host.library, SUITE.binary, host.folder])
        host.run(["chmod", "-R", "a+rX", host.folder])
        user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        preload = ["env", f"LD_PRELOAD={host.folder / host.library.name}"]
        return ["prlimit", f"--memlock={8 << 20}", *user, *preload, "./promotion", "--role"]

    count = 500 if full else 40
    target = [rdma_host.address, rdma_host.free_port()]
    server = rdma_host.start([*confined(rdma_host), "echo", *target, count])
    server.wait_for_output("listening")
    output = rdma_peer.run([*confined(rdma_peer), "crowd", *target, count, 100, 12], timeout=LONG)
    print(output)
    promoted, pinned = map(int, re.search(r"(\d+) on RDMA, (\d+) KiB", output).groups())
    assert promoted >= 12 and pinned <= 4096
    server.finish()
