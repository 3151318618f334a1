"""Picks the part of a long suite that runs without --full.

The choice depends on each case's name alone, so adding a case never moves another in or out.
"""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

from .project import ROOT

T = TypeVar("T")


def stable_hash(name: str) -> int:
    """Python's own `hash` differs from one process to the next."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def pick(choices: Sequence[T], name: str, turn: int = 0) -> T:
    """The choice for this name. Each further `turn` gives the next one."""
    return choices[(stable_hash(name) + turn) % len(choices)]


def ever_failed() -> list[tuple[str, str]]:
    """The suite and the case of each line of tests/ever-failed.txt."""
    lines = (ROOT / "tests" / "ever-failed.txt").read_text().splitlines()
    entries = [words for line in lines if (words := line.partition("#")[0].split())]
    return [(suite, case) for suite, case in entries]


def failed_seeds() -> list[int]:
    return [int(case) for suite, case in ever_failed() if suite == "seed"]
