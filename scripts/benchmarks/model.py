"""What is measured and how it is judged. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import median
from typing import Literal

Metric = Literal[
    "rate",
    "latency_us",
    "p99_us",
    "p999_us",
    "cpu_us",
    "server_cpu_us",
    "fast_share",
    "bytes",
    "lanes",
    "pair_rate",
]


class Unavailable(Exception):
    """This machine or user cannot run the row."""


@dataclass(frozen=True)
class Sample:
    """One run of one variant. CPU times are for each operation."""

    rate: float | None = None
    latency_us: float | None = None
    p99_us: float | None = None
    cpu_us: float | None = None
    server_cpu_us: float | None = None
    fast_share: float | None = None
    # Memory for each connection.
    bytes: float | None = None
    p999_us: float | None = None
    lanes: float | None = None
    # Requests a second, where `rate` is that of a neighbour.
    pair_rate: float | None = None


def values(samples: Sequence[Sample], metric: Metric) -> list[float]:
    return [value for sample in samples if (value := getattr(sample, metric)) is not None]


def spread(figures: Sequence[float]) -> float:
    """The range, as a share of the median."""
    middle = median(figures)
    return (max(figures) - min(figures)) / middle if middle else 0.0


def ratios(ours: Sequence[Sample], theirs: Sequence[Sample], metric: Metric) -> list[float]:
    """One for each round in which both have the figure."""
    pairs = ((getattr(a, metric), getattr(b, metric)) for a, b in zip(ours, theirs, strict=False))
    return [a / b for a, b in pairs if a is not None and b]


class Rule(Enum):
    HIGHER = "at least {}x"
    LOWER = "at least {}x lower"
    AT_MOST = "at most {}x"
    AT_MOST_MORE = "at most {} more"
    REACHES = "at least {}"

    @property
    def at_least(self) -> bool:
        return self in (Rule.HIGHER, Rule.LOWER, Rule.REACHES)


@dataclass(frozen=True)
class Target:
    metric: Metric
    rule: Rule
    bound: float
    # The variant to compare with, if not the row's baseline.
    against: str | None = None
    # The target also counts as met if this alternative is.
    alternative: "Target | None" = None
    # The worst round must meet the bound, and not only the median.
    every_round: bool = False

    def figure(self, ours: float, theirs: float) -> float:
        if self.rule is Rule.REACHES:
            return ours
        if self.rule is Rule.AT_MOST_MORE:
            return ours - theirs
        return theirs / ours if self.rule is Rule.LOWER else ours / theirs


@dataclass(frozen=True)
class Verdict:
    target: Target
    against: str
    figure: float
    worst: float
    alternative: "Verdict | None"

    @property
    def met(self) -> bool:
        figure, bound = self.worst if self.target.every_round else self.figure, self.target.bound
        own = figure >= bound if self.target.rule.at_least else figure <= bound
        return own or (self.alternative is not None and self.alternative.met)


def judge(target: Target, samples: dict[str, list[Sample]]) -> Verdict:
    """The first variant is the baseline and the second is judged: the median over the rounds."""
    baseline, subject, *_ = samples
    against = target.against or baseline
    ours, theirs = (values(samples[name], target.metric) for name in (subject, against))
    figures = [target.figure(*pair) for pair in zip(ours, theirs, strict=True)]
    worst = min(figures) if target.rule.at_least else max(figures)
    alternative = judge(target.alternative, samples) if target.alternative else None
    return Verdict(target, against, median(figures), worst, alternative)


@dataclass(frozen=True)
class Outcome:
    """All rounds of one row, or why they failed."""

    name: str
    title: str
    unit: str
    samples: dict[str, list[Sample]]
    verdicts: list[Verdict]
    error: str | None = None
    skipped: str | None = None
