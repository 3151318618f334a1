"""The C suites of tests/c: one binary for each folder, which lists and runs named cases."""

import functools
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .host import HANG_LIMIT, Environment, Host
from .project import ROOT, TARGET
from .share import ever_failed, pick

SOURCES = ROOT / "tests" / "c"


@functools.cache
def build_suites(target: str = "all") -> None:
    make = subprocess.run(
        ["make", "-s", "-j2", "-C", SOURCES, target], capture_output=True, text=True
    )
    assert make.returncode == 0, f"the C suites did not build:\n{make.stdout}{make.stderr}"


class Suite:
    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def binary(self) -> Path:
        build_suites(self.name)
        return TARGET / "tests" / self.name

    def _list(self, *tag: str) -> list[str]:
        return subprocess.check_output([self.binary, "--list", *tag], text=True).split()

    @functools.cached_property
    def cases(self) -> list[str]:
        names = self._list()
        assert names, f"the suite {self.name} has no cases"
        return names

    def tagged(self, tag: str) -> list[str]:
        names = self._list(tag)
        assert names, f"no case of {self.name} is tagged {tag}"
        return names

    @functools.cached_property
    def regressions(self) -> set[str]:
        """The cases that have ever failed, by their tag or by tests/ever-failed.txt."""
        listed = {case for suite, case in ever_failed() if suite == self.name}
        return listed | set(self._list("regression"))

    def share(self, cases: Sequence[str], one_in: int, turn: int = 0) -> list[str]:
        """About one in so many of `cases`, and every regression. Each `turn` takes other cases."""
        turns = range(one_in)
        return [it for it in cases if pick(turns, it) == turn or it in self.regressions]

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
