"""Generated call sequences obey a model of TCP, which the bare kernel validates."""

import re

import pytest

from support.share import failed_seeds
from support.suites import Suite

SUITE = Suite("sequences")
SHARE, FULL = 1000, 100_000
# Each run takes seeds of its own. The threshold decides where promotion starts by itself.
RUNS = {
    "ipv4-at-once": (0, False, 0),
    "ipv4-midway": (1, False, 12),
    "ipv6-at-once": (2, True, 0),
    "ipv6-midway": (3, True, 30),
}


@pytest.fixture(params=RUNS)
def run_seeds(request, host, full):
    """Runs a share of the seeds and returns how many sequences and bytes took the fast path."""
    index, ipv6, promote_after = RUNS[request.param]
    count = FULL // len(RUNS) if full else SHARE

    def run(path):
        env = {"TEST_PATH": path, "TEST_ADDRESS": host.address6 if ipv6 else host.address}
        if path != "tcp":
            env |= host.preload(RSRS_PROMOTE_AFTER=promote_after, RSRS_LOG="warn").env
        command = [SUITE.binary, "--role", "seeds", index * FULL, count]
        output = host.run(command, env, timeout=1800 if full else 300)
        print(output)
        assert f"{count} sequences" in output
        fast = re.search(r"fast path: (\d+) sequences, .* sends, (\d+) of \d+ bytes", output)
        return int(fast[1]), int(fast[2])

    return run


def test_generated_on_the_bare_kernel(run_seeds):
    assert run_seeds("tcp") == (0, 0)


def test_generated_on_shared_memory(run_seeds):
    # The program itself fails if the fast path's share is too small.
    assert min(run_seeds("shm")) > 0


@pytest.mark.parametrize("path", ["tcp", "shm"])
@pytest.mark.parametrize(
    "first", [1_000_000, 2_000_000], ids=["unseen-calls-and-kills", "sleepers"]
)
def test_generated_with_further_steps(host, full, first, path):
    # Several processes, because each spends much of its time waiting for timed recalls.
    processes = 10
    count = (50_000 if full else SHARE) // processes
    env = {"TEST_PATH": path, "TEST_ADDRESS": host.address}
    if path != "tcp":
        env |= host.preload(RSRS_PROMOTE_AFTER=12, RSRS_LOG="warn").env
    commands = [["--role", "seeds", first + index * count, count] for index in range(processes)]
    for process in [host.start([SUITE.binary, *command], env) for command in commands]:
        assert process.wait(timeout=1800 if full else 300) == 0, process.output
        print(process.output)
        assert f"{count} sequences" in process.output


@pytest.mark.parametrize("path", ["tcp", "shm"])
@pytest.mark.parametrize("seed", failed_seeds())
def test_seed_that_has_failed(host, seed, path):
    env = host.preload(RSRS_PROMOTE_AFTER=0).env if path == "shm" else {}
    sequence = SUITE.run(host, "--role", "print", seed)
    SUITE.run(host, "--role", "replay", sequence.strip(), path=path, env=env)


def test_named_on_the_bare_kernel(host):
    SUITE.run(host, *SUITE.cases)


def test_named_on_shared_memory(host):
    SUITE.run(host, *SUITE.cases, path="shm", env=host.preload(RSRS_PROMOTE_AFTER=0).env)
