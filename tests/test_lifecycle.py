"""Idle waits and busy messages cost nothing, and connections and processes end without a trace."""

import os
import re

import pytest

from support.suites import Suite

SUITE = Suite("lifecycle")
LONG_LIMIT = 1800
PATHS = ["tcp", "shm", pytest.param("rdma", marks=pytest.mark.rdma)]


class Place:
    """A host, and the settings that put its connections on a path. `tcp` is the bare kernel."""

    def __init__(self, host, path):
        self.host, self.path = host, path

    def run(self, suite, *cases, tool=(), timeout=120, **settings):
        env = {"TEST_PATH": self.path, "TEST_ADDRESS": self.host.address, **settings}
        env["TEST_HANG_SECONDS"] = timeout
        if self.path != "tcp":
            env |= {"LD_PRELOAD": self.host.library, "RSRS_PROMOTE_AFTER": 0}
        if self.path == "rdma":
            env["RSRS_CONNECT"] = "rdma-first"
        return self.host.run([*tool, suite.binary, *cases], env, timeout=timeout + 10)

    def trace(self, case, **settings):
        """The output, and the system calls of all threads and children between the two marks."""
        output = self.run(SUITE, case, tool=["strace", "-f", "-o", "trace"], **settings)
        marked = re.search(
            r"mark-begin.*?\n(.*)^[^\n]*mark-end", self.host.read("trace"), re.S | re.M
        )
        return output, marked[1].splitlines()


@pytest.fixture
def full(full):
    return full or os.environ.get("TEST_FULL") == "1"


@pytest.fixture
def place(request, path):
    return Place(request.getfixturevalue("rdma_host" if path == "rdma" else "host"), path)


def figures(output):
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", output)}


@pytest.mark.parametrize("path", PATHS)
def test_idle_process_never_wakes(place, full):
    _, calls = place.trace("idle_waits", TEST_IDLE_SECONDS=20 if full else 2)
    assert len(calls) == 1 and "nanosleep(" in calls[0], "\n".join(calls)


@pytest.mark.parametrize("gate", ["always", "shared"])
def test_cost_of_idle_pollers(rdma_host, full, gate):
    trips = 2000 if full else 100
    output = Place(rdma_host, "rdma").run(
        SUITE, "idle_pollers_beside_traffic", timeout=600, RSRS_GATE=gate, TEST_ROUND_TRIPS=trips
    )
    print(f"RSRS_GATE={gate}: {output}")
    switches = figures(output)["poller_switches"]
    assert switches == 0 if gate == "shared" else switches > 0


def test_idle_pollers_cost_a_promoted_connection_nothing(rdma_host, roce, full):
    env = rdma_host.preload(RSRS_TRANSPORTS="rdma", RSRS_LOG="warn", TEST_HANG_SECONDS=600).env
    env["TEST_ROUND_TRIPS"] = 2000 if full else 100
    output = SUITE.run(rdma_host, "idle_pollers_beside_traffic", path="rdma", env=env, timeout=610)
    print(output)
    assert figures(output)["poller_switches"] == 0


def test_idle_pollers_cost_nothing_on_shared_memory(host):
    output = Place(host, "shm").run(SUITE, "idle_pollers_beside_traffic")
    assert figures(output)["poller_switches"] == 0


@pytest.mark.parametrize("path", PATHS)
def test_many_processes(place, full):
    if place.path == "rdma":
        total, at_once = (256, 64) if full else (16, 16)
    else:
        total = at_once = 4096 if full else 256
    output = place.run(
        SUITE,
        "many_processes",
        timeout=LONG_LIMIT if full else 120,
        TEST_PROCESSES=total,
        TEST_AT_ONCE=at_once,
    )
    assert figures(output) == {"processes": total, "at_once": at_once}


@pytest.mark.parametrize("path", PATHS)
def test_connections_leave_nothing(place, full):
    quick, whole = (32, 2000) if place.path == "rdma" else (3000, 100_000)
    output = place.run(
        SUITE,
        "connections_leave_nothing",
        timeout=LONG_LIMIT if full else 120,
        TEST_CONNECTIONS=whole if full else quick,
    )
    print(output)
    assert figures(output)["connections"] == (whole if full else quick)


def test_trace_counts_the_kernels_calls(host):
    _, calls = Place(host, "tcp").trace("busy_recv", TEST_MESSAGES=500)
    assert len(calls) == 2 * 500


@pytest.mark.parametrize("case", ["recv", "poll", "select", "epoll", "round_trips"])
def test_busy_message_makes_no_system_call(host, case):
    output, lines = Place(host, "shm").trace(f"busy_{case}", RSRS_SPIN_US=10**6)
    calls = [line for line in lines if "resumed>" not in line]
    seen = figures(output)
    print(f"{len(calls)} system calls: {output}")
    # Each of the two ends may confirm with the kernel about once a millisecond.
    assert len(calls) <= 20 + 4 * seen["microseconds"] / 1000, "\n".join(calls[:40])
    assert seen["fast_messages"] >= 0.9 * seen["messages"]
    if case != "round_trips":
        assert len(calls) < seen["messages"] / 20


def valgrind_cases(name, full):
    if name == "lifecycle":
        # The other cases measure memory or context switches, which would be valgrind's own.
        return ["connections_come_and_go", "many_processes"]
    # valgrind's own signal delivery fails these two, even without the library.
    unfit = {"storm_nodefer", "storm_onstack"}
    # It also ignores the mask that holds signals back behind a deferred one, and so their order.
    unfit.add("storm_siginfo")
    cases = [case for case in Suite(name).cases if case not in unfit]
    return cases if full else Suite(name).share(cases, one_in=13)


@pytest.mark.parametrize("name", ["stress", "interruptions", "lifecycle"])
def test_valgrind_finds_no_error(host, full, name):
    valgrind = ["valgrind", "--quiet", "--fair-sched=yes", "--error-exitcode=99"]
    output = Place(host, "shm").run(
        Suite(name),
        *valgrind_cases(name, full),
        tool=valgrind,
        timeout=LONG_LIMIT if full else 120,
        STRESS_ROUNDS=300,  # Sparse messages stay on TCP, and a crowd shares the rounds.
        TEST_PROCESSES=8,
        TEST_SIGNALS=100,
    )
    # A process that is killed has no exit status to report its errors with.
    assert not re.search(r"^==\d+==", output, re.M), output
