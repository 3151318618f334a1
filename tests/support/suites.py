"""The C suites of tests/c: one binary for each folder, which lists and runs named cases."""

import functools
import subprocess
from pathlib import Path

from .host import HANG_LIMIT, Environment, Host
from .project import ROOT, TARGET

SOURCES = ROOT / "tests" / "c"


@functools.cache
def build_suites() -> None:
    make = subprocess.run(["make", "-s", "-j2", "-C", SOURCES], capture_output=True, text=True)
    assert make.returncode == 0, f"the C suites did not build:\n{make.stdout}{make.stderr}"


class Suite:
    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def binary(self) -> Path:
        build_suites()
        return TARGET / "tests" / self.name

    @functools.cached_property
    def cases(self) -> list[str]:
        names = subprocess.check_output([self.binary, "--list"], text=True).split()
        assert names, f"the suite {self.name} has no cases"
        return names

    def tagged(self, tag: str) -> list[str]:
        names = subprocess.check_output([self.binary, "--list", tag], text=True).split()
        assert names, f"no case of {self.name} is tagged {tag}"
        return names

    def run(
        self,
        host: Host,
        *cases: str,
        path: str = "tcp",
        env: Environment | None = None,
        timeout: float = HANG_LIMIT,
    ) -> str:
        """Runs cases that must pass on `path`, at the host's address. `env` loads the library."""
        settings = {"TEST_PATH": path, "TEST_ADDRESS": host.address, **(env or {})}
        return host.run([self.binary, *cases], settings, timeout=timeout)
