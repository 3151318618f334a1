"""No thread sleeps while its socket is ready: lock-step rounds in which a lost wake-up stalls."""

import os
import shutil
import subprocess

import pytest

from support import stress
from support.host import HANG_LIMIT
from support.project import ROOT, TARGET
from support.stress import APIS, GATES, SUITE, Setup


@pytest.fixture
def full(full):
    return full or os.environ.get("TEST_FULL") == "1"


def assert_no_stall(setup, cases, rounds, full, **settings):
    timeout = stress.NO_LIMIT if full else HANG_LIMIT
    played = 0
    for case, share in stress.shares(cases, setup.path).items():
        result = setup.run(case, rounds * share, timeout, **settings)
        assert result.passed, result.output
        played += result.rounds
    assert played >= rounds
    print(f"{played} rounds")


def test_kernel_passes_every_scenario(host, library):
    assert_no_stall(Setup(host, library, "tcp"), SUITE.cases, 5000, full=False)


@pytest.mark.parametrize("api", APIS)
def test_no_stall_on_shared_memory(host, library, full, api):
    rounds = (10_000_000 if full else 200_000) // len(APIS)
    setup = Setup(host, library, "shm", api, seed=1 + APIS.index(api))
    assert_no_stall(setup, SUITE.cases, rounds, full)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("api", ["rsocket", pytest.param("libc", marks=pytest.mark.full)])
def test_no_stall_on_rdma(rdma_host, library, full, api, gate):
    turn = APIS.index(api) * len(GATES) + GATES.index(gate)
    # Each combination has a share of the cases. Emulation makes those of libc take minutes.
    cases = SUITE.cases if full else SUITE.share(SUITE.cases, len(APIS) * len(GATES), turn)
    rounds = (200_000 if full else 1000) // len(APIS)
    assert_no_stall(Setup(rdma_host, library, "rdma", api, gate, 1 + turn), cases, rounds, full)


def build_with(feature, optimised=False):
    """The build must not stay in the usual one's place."""
    target = TARGET / "optimised" if optimised else TARGET
    command = ["cargo", "build", "--quiet", "-plibrsrs", f"--features={feature}"]
    options = ["--config=profile.dev.opt-level=2"] if optimised else []
    subprocess.run([*command, *options, "--target-dir", target], cwd=ROOT, check=True)
    folder = target / feature
    folder.mkdir(exist_ok=True)
    built = target / "debug" / "librsrs.so"
    copy = shutil.copy(built, folder / built.name)
    built.unlink()
    return copy


def test_no_timer_hides_a_lost_wake_up(host, full):
    """Every wait sleeps at once, and only the writer's wake-up can end that."""
    setup = Setup(host, build_with("no-timers", optimised=full), "shm", seed=3)
    assert_no_stall(setup, SUITE.cases, 10_000_000 if full else 50_000, full, RSRS_SPIN_US=0)


@pytest.fixture(scope="module")
def mute_library():
    """A build in which raising the gate wakes nobody."""
    return build_with("mute-gate")


@pytest.mark.parametrize("gate", GATES)
def test_gate_is_what_prevents_the_stall(mute_library, rdma_host, library, gate):
    normal = Setup(rdma_host, library, "rdma", gate=gate).run("stolen_poll", 100, HANG_LIMIT)
    assert normal.passed, normal.output
    muted = Setup(rdma_host, mute_library, "rdma", gate=gate)
    result = muted.run("stolen_poll", 1000, HANG_LIMIT, STRESS_STALL_SECONDS=5)
    assert result.stalls == 1 and not result.passed, result.output


def test_script_reports_totals(host, library):
    options = ["--library", library, "--api", "libc", "--rounds", 300, "lone_poll", "lone_select"]
    output = host.run([ROOT / "scripts" / "stress", *options])
    assert output.splitlines()[-1].split()[:3] == ["total", "300", "0"]
