"""What a load generator reports."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    operations: float
    rate: float
    latency_us: float | None = None
    p99_us: float | None = None
    p999_us: float | None = None


def number(pattern: str, output: str) -> float:
    """The number that the pattern's one group finds."""
    match = re.search(pattern, output)
    assert match, f"no match for {pattern!r} in:\n{output}"
    return float(match[1])
