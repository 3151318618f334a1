"""Fixtures for every test outside cargo.

def test_echo(host):                      # or rdma_host, and rdma_peer for a second machine
    port, loaded = host.free_port(), host.preload(RSRS_PROMOTE_AFTER=0)
    server = host.serve(["server", port], port, loaded.env)
    assert "done" in host.run(["client", host.address, port], loaded.env)
    server.stop()
    loaded.log().assert_carried("shm", share=0.5)
"""

import contextlib
import os
from pathlib import Path

import pytest

from support import network
from support.agent import Agent
from support.ends import Ends
from support.guests import Guests, Machine, RemoteAgent
from support.host import Host
from support.project import LIBRARY
from support.suites import SOURCES, build_suites

HOSTS = pytest.StashKey[list[Host]]()


def pytest_addoption(parser):
    group = parser.getgroup("rsrs")
    group.addoption("--library", type=Path, default=LIBRARY, help="--library=PATH tests that file")
    group.addoption(
        "--rdma-address",
        default=os.environ.get("TEST_RDMA_ADDRESS"),
        help="IPv4 address of a local RDMA device to use instead of guests (TEST_RDMA_ADDRESS)",
    )
    group.addoption(
        "--rdma-address6",
        default=os.environ.get("TEST_RDMA_ADDRESS6"),
        help="IPv6 address of that device (TEST_RDMA_ADDRESS6)",
    )
    group.addoption(
        "--rdma-device",
        choices=["rxe", "siw"],
        default=os.environ.get("RDMA_VM_DEVICE", "rxe"),
        help="the guests' device: Soft-RoCE or Soft-iWARP (RDMA_VM_DEVICE)",
    )
    group.addoption("--full", action="store_true", help="run long tests whole, not a share")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("full")])
        items[:] = [it for it in items if not it.get_closest_marker("full")]
    for item in items:
        if "rdma_machines" in item.fixturenames:
            item.add_marker(pytest.mark.rdma)
        if item.get_closest_marker("root") and os.geteuid() != 0:
            item.add_marker(pytest.mark.skip(reason="needs root"))
    # Last and by kind, so that the guests are up no longer, and boot no more often, than needed.
    items.sort(key=lambda item: [bool(item.get_closest_marker(it)) for it in ("rdma", "in_turns")])


def _forbid_skip_in_ci(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"no test may be skipped in CI: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call":
        for each in item.stash.get(HOSTS, []):
            text = ""
            try:
                text = each.report()
                # Only a guest's kernel can tell why it has ended a program with a signal.
                if isinstance(each.agent, RemoteAgent):
                    text += "\nkernel log:\n" + each.run(["sh", "-c", "dmesg | tail -n 80"])
            except (OSError, AssertionError) as error:
                text += f"\nunreachable: {error}"
            report.sections.append((f"host {each.address}", text))
    return _forbid_skip_in_ci(report)


def _lend(request, host):
    request.node.stash.setdefault(HOSTS, []).append(host)
    with host:
        yield host


@pytest.fixture(scope="session")
def library(pytestconfig):
    """The path of librsrs.so."""
    path = pytestconfig.getoption("library").resolve()
    if not path.exists():
        pytest.fail(f"{path} is missing: run `cargo build --release`", pytrace=False)
    return path


@pytest.fixture(scope="session")
def full(pytestconfig):
    """Whether long tests run whole."""
    return pytestconfig.getoption("full")


@pytest.fixture(scope="session")
def local_agent():
    return Agent()


@pytest.fixture
def host(request, local_agent, library):
    """This machine, on loopback."""
    yield from _lend(request, Host(local_agent, library=library))


@pytest.fixture(scope="session")
def booted_guests(pytestconfig, library):
    def prepare(machine):
        with machine.host(library) as guest:
            network.prepare(guest)

    if SOURCES.exists():
        build_suites()
    with contextlib.closing(Guests(pytestconfig.getoption("rdma_device"), prepare)) as guests:
        yield guests


@pytest.fixture
def rdma_machines(request, pytestconfig, local_agent, booted_guests):
    if address := pytestconfig.getoption("rdma_address"):
        machine = Machine(local_agent, address, pytestconfig.getoption("rdma_address6"))
        return machine, machine
    return booted_guests.machines(in_turns=bool(request.node.get_closest_marker("in_turns")))


@pytest.fixture
def rdma_host(request, rdma_machines, library):
    """A machine with an RDMA device at `address`."""
    yield from _lend(request, rdma_machines[0].host(library))


@pytest.fixture
def guest(rdma_host, pytestconfig):
    """For a test that changes the whole machine."""
    if pytestconfig.getoption("rdma_address"):
        pytest.skip("runs only in a guest")
    return rdma_host


@pytest.fixture
def rdma_peer(request, rdma_machines, library):
    """The other end of `rdma_host`'s cable; with a real device, the same machine."""
    yield from _lend(request, rdma_machines[1].host(library))


@pytest.fixture
def roce(pytestconfig):
    if pytestconfig.getoption("rdma_device") == "siw":
        pytest.skip("needs RoCE")


@pytest.fixture
def guests(pytestconfig):
    if pytestconfig.getoption("rdma_address"):
        pytest.skip("changes the network or its user, so it needs the two guests")


@pytest.fixture
def promoting(rdma_host, rdma_peer):
    """Two ends whose busy connections move to RDMA."""
    # Two guests need no settings. On one machine, shared memory would come first.
    settings = {"RSRS_TRANSPORTS": "rdma"} if rdma_host.address == rdma_peer.address else {}
    return Ends.on(rdma_host, rdma_peer, "both", **settings)
