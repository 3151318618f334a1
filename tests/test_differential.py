"""Plain C programs see the same on the bare kernel and under the library."""

import os

import pytest

from support.suites import Suite

SUITE = Suite("differential")
FAMILIES = pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
# The cases spend most of their time asleep.
PROCESSES = 4


def run(host, cases, path, env, *, ipv6=False, processes=PROCESSES):
    address = host.address6 if ipv6 else host.address
    if address is None:
        pytest.skip("the device has no IPv6 address: see --rdma-address6")
    settings = {"TEST_PATH": path, "TEST_ADDRESS": address, **env}
    shares = [cases[first::processes] for first in range(min(processes, len(cases)))]
    started = [host.start([SUITE.binary, *share], settings) for share in shares]
    statuses = [process.wait(timeout=900) for process in started]
    lines = [line for process in started for line in process.output.splitlines()]
    passed = {line.removeprefix("ok ") for line in lines if line.startswith("ok ")}
    complaints = "\n".join(line for line in lines if not line.startswith("ok "))
    assert passed == set(cases) and not any(statuses), complaints


def run_on_kernel_and_shared_memory(host, cases):
    run(host, cases, "tcp", {})
    run(host, cases, "shm", host.preload().env)


@FAMILIES
def test_on_the_bare_kernel(host, ipv6):
    run(host, SUITE.cases, "tcp", {}, ipv6=ipv6)


@FAMILIES
def test_on_shared_memory(host, ipv6):
    run(host, SUITE.cases, "shm", host.preload().env, ipv6=ipv6)


@FAMILIES
@pytest.mark.parametrize("path", ["tcp", "shm"])
def test_recall_and_what_the_hooks_do_not_see(host, ipv6, path):
    run(host, SUITE.tagged("lane"), path, host.preload().env if path == "shm" else {}, ipv6=ipv6)


def test_with_the_fast_paths_switched_off(host):
    run(host, SUITE.cases, "tcp", host.preload(RSRS_TRANSPORTS="none").env)


@FAMILIES
def test_on_direct_rdma(rdma_host, full, ipv6):
    # Emulated guests are slow.
    cases = SUITE.tagged("direct")
    cases = cases if full else SUITE.share(cases, one_in=6, turn=ipv6)
    env = rdma_host.preload(RSRS_CONNECT="rdma-first", TEST_HANG_SECONDS=90).env
    with rdma_host.sending_rdma(packets=len(cases)):
        run(rdma_host, cases, "rdma", env, ipv6=ipv6, processes=2)


@pytest.fixture
def guest(request, pytestconfig):
    """A machine on which the tests are root, and may raise any limit."""
    if pytestconfig.getoption("rdma_address") and os.geteuid() != 0:
        pytest.skip("needs root, or the guests")
    return request.getfixturevalue("rdma_host")


@pytest.mark.rdma
def test_giving_up_privileges(guest):
    run_on_kernel_and_shared_memory(guest, SUITE.tagged("root"))


@pytest.mark.rdma
def test_descriptor_numbers_past_65536(guest):
    run_on_kernel_and_shared_memory(guest, SUITE.tagged("high-numbers"))
