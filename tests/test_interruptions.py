"""Signals, cancellation, timeouts and other threads end a blocked call as they do on Linux."""

import os

import pytest

from support.parameters import one_for_each
from support.share import pick, stable_hash
from support.suites import Suite

SUITE = Suite("interruptions")
CALLS = ("recv", "send", "accept", "connect", "poll", "select", "epoll_wait")
WAYS = (
    "cancel",
    "cancel_early",
    "jump",
    "eintr",
    "restart",
    "ignored_signal",
    "timeout_forbids_restart",
    "timeout",
    "handler_writes",
    "shut_down",
    "close_socket",
    "fork_beside",
    "exit_beside",
    "exit_from_handler",
)
# Long enough for the suite to notice that a call is spinning, and to interrupt it there.
LONG_SPIN_US = {"shm": 60_000, "rdma": 300_000}


@pytest.fixture
def full(full):
    return full or os.environ.get("TEST_FULL") == "1"


def cases_of(way):
    return [f"{way}_{call}" for call in CALLS]


def handler_cases():
    blocked = {case for way in WAYS for case in cases_of(way)}
    return [case for case in SUITE.cases if case not in blocked]


def run_together(host, cases, path, env):
    """The cases mostly sleep, so they may share the CPUs."""
    settings = {"TEST_PATH": path, "TEST_ADDRESS": host.address, "TEST_HANG_SECONDS": 60, **env}
    processes = [host.start([SUITE.binary, case], settings) for case in cases]
    failures = [process.output for process in processes if process.wait() != 0]
    assert not failures, "".join(failures)


def on_shm(host, **settings):
    return host.preload(RSRS_PROMOTE_AFTER=0, **settings).env


def on_rdma(host, **settings):
    return host.preload(RSRS_CONNECT="rdma-first", **settings).env


def test_kernel_passes_every_case(host):
    for start in range(0, len(SUITE.cases), 30):
        run_together(host, SUITE.cases[start : start + 30], "tcp", {})


@pytest.mark.parametrize("way", WAYS)
def test_sleeping_on_shared_memory(host, way):
    run_together(host, cases_of(way), "shm", on_shm(host))


@pytest.mark.parametrize("way", WAYS)
def test_spinning_on_shared_memory(host, way):
    # accept and connect do not involve shared memory. One at a time, as spinners need a CPU.
    cases = [case for case in cases_of(way) if not case.endswith(("_accept", "_connect"))]
    SUITE.run(host, *cases, path="shm", env=on_shm(host, RSRS_SPIN_US=LONG_SPIN_US["shm"]))


@pytest.mark.parametrize(("way", "state"), one_for_each(WAYS, ["sleeping", "spinning"]))
def test_on_rdma(rdma_host, full, way, state, pytestconfig):
    spinning = state == "spinning"
    settings = {"RSRS_GATE": pick(("always", "shared"), f"gate {way}", turn=spinning)}
    if spinning:
        settings["RSRS_SPIN_US"] = LONG_SPIN_US["rdma"]
    cases = cases_of(way)
    if pytestconfig.getoption("rdma_device") == "siw":
        # A connect is blocked by filling the TCP queue, which an iWARP listener lacks.
        cases.remove(f"{way}_connect")
    if not full:
        chosen = sorted(cases, key=stable_hash)[spinning]
        cases = [case for case in cases if case == chosen or case in SUITE.regressions]
    SUITE.run(rdma_host, *cases, path="rdma", env=on_rdma(rdma_host, **settings))


def test_handlers_on_shared_memory(host, full):
    env = on_shm(host, TEST_SIGNALS=50_000 if full else 4000)
    SUITE.run(host, *handler_cases(), path="shm", env=env)


def test_handlers_on_rdma(rdma_host, full):
    env = on_rdma(rdma_host, TEST_SIGNALS=2000 if full else 200)
    SUITE.run(rdma_host, *handler_cases(), path="rdma", env=env)


def test_signal_between_spin_and_sleep_ends_the_call(host):
    cases = SUITE.tagged("last-instruction")
    run_together(host, cases, "tcp", {})
    run_together(host, cases, "shm", on_shm(host, RSRS_SPIN_US=1))


def test_long_spin_is_interrupted_on_shared_memory(host):
    SUITE.run(host, "calls_are_caught_spinning", path="shm", env=on_shm(host, RSRS_SPIN_US=10**6))


def test_long_spin_is_interrupted_on_rdma(rdma_host):
    env = on_rdma(rdma_host, RSRS_SPIN_US=10**6)
    SUITE.run(rdma_host, "calls_are_caught_spinning", path="rdma", env=env)
