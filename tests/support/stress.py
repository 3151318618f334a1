"""Runs the lock-step scenarios of tests/c/stress, for pytest and for scripts/stress."""

import functools
import math
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .host import Host
from .project import TARGET
from .share import pick
from .suites import SOURCES, Suite

SUITE = Suite("stress")
APIS = ("libc", "rsocket")
GATES = ("always", "shared")
FEWEST_ROUNDS = 50
MOST_ROUNDS = 2**32 // 128  # The suite's counters are 32 bits wide, and 65 threads may raise one.
NO_LIMIT = 10**6  # Seconds. The suite notices a stall by itself.

# Each scenario's share of the rounds. Shared memory can lose a wake-up only between spinning and
# sleeping, which `lone` reaches most cheaply; RDMA loses one when threads share a socket.
SCENARIOS = ("lone", "sender", "overlap", "readers", "inout", "writers", "stolen", "crowd")
WEIGHTS = {
    "shm": dict(zip(SCENARIOS, (820, 60, 40, 40, 25, 10, 1, 4), strict=True)),
    "rdma": dict(zip(SCENARIOS, (200, 330, 140, 170, 100, 30, 20, 10), strict=True)),
}
# The suite's jitter is spread around these, so that messages arrive as readers fall asleep.
SPIN_US = {"shm": (5, None, 5, 0), "rdma": (0, 100, None, 0)}

REPORT = re.compile(r"^\w+ rounds=(\d+) stalls=(\d+) worst_delay_us=(\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Result:
    case: str
    passed: bool
    rounds: int
    stalls: int
    worst_delay_us: int
    output: str


def shares(cases: Sequence[str], path: str) -> dict[str, float]:
    """Each case's fraction of a whole run."""
    weights = {case: WEIGHTS.get(path, WEIGHTS["shm"])[case.split("_")[0]] for case in cases}
    return {case: weight / sum(weights.values()) for case, weight in weights.items()}


@functools.cache
def program(api: str, library: Path) -> Path:
    if api == "libc":
        return SUITE.binary
    folder = f"LIBRARY_FOLDER={library.parent}"
    subprocess.run(["make", "-s", "-C", SOURCES, folder, "stress-rsocket"], check=True)
    return TARGET / "tests" / "stress-rsocket"


@dataclass(frozen=True)
class Setup:
    """Where and how cases run. The path `tcp` is the bare kernel."""

    host: Host
    library: Path
    path: str
    api: str = "libc"
    gate: str = "always"
    seed: int = 1

    def environment(self, case: str) -> dict[str, object]:
        env: dict[str, object] = {
            "TEST_PATH": self.path,
            "TEST_ADDRESS": self.host.address,
            "TEST_HANG_SECONDS": NO_LIMIT,
            "STRESS_SEED": self.seed,
        }
        if self.path == "tcp":
            return env
        env |= {"RSRS_GATE": self.gate, "RSRS_PROMOTE_AFTER": 0}
        if self.api == "rsocket":
            env["LD_LIBRARY_PATH"] = self.library.parent
        else:
            env["LD_PRELOAD"] = self.library
        if self.path == "rdma":
            env["RSRS_CONNECT"] = "rdma-first"
        # The prefix keeps this choice apart from the one that puts the case into a share.
        spin = pick(SPIN_US[self.path], f"spin of {case}", self.seed)
        if case.startswith("stolen"):
            spin = 0
        return env if spin is None else env | {"RSRS_SPIN_US": spin}

    def run(
        self, case: str, rounds: float, timeout: float = NO_LIMIT, **settings: object
    ) -> Result:
        played = min(max(math.ceil(rounds), FEWEST_ROUNDS), MOST_ROUNDS)
        env = self.environment(case) | {"STRESS_ROUNDS": played} | settings
        process = self.host.start([program(self.api, self.library), case], env)
        passed = process.wait(timeout) == 0
        output = process.output
        report = REPORT.search(output)
        done, stalls, delay = map(int, report.groups()) if report else (0, 0, 0)
        return Result(case, passed and report is not None, done, stalls, delay, output)
