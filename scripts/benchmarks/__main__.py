"""Runs each workload on its baseline and on the library in turn, and judges the medians.

Variables named RSRS_* reach the programs.
The exit status is 1 if a check of a result or a path failed.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import sys
from dataclasses import replace
from pathlib import Path

from support.project import LIBRARY, TARGET

from . import chart, report
from .model import Outcome, Sample, Unavailable, judge
from .rig import SETTINGS, Rig
from .rows import ROWS, Row


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def labelled_library(text: str) -> tuple[str, Path]:
    label, _, path = text.rpartition("=")
    return label or "other", Path(path).resolve()


def spin_length(text: str) -> str:
    if int(text) < 0:
        raise ValueError(text)
    return str(int(text))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="rows to run, or their first words (default: all)")
    add("--list", action="store_true", help="name the rows and exit")
    add("--rounds", type=positive, default=5, help="runs of each variant (default: 5)")
    add("--seconds", type=positive, default=2, help="rough length of a run (default: 2)")
    add("--cpus", type=int, nargs=2, metavar=("SERVER", "CLIENT"), help="default: the first two")
    add("--library", type=Path, default=LIBRARY, help="measure this one, and build nothing")
    add(
        "--compare",
        type=labelled_library,
        action="append",
        default=[],
        metavar="[LABEL=]LIBRARY",
        help="a further build to run in the same rounds; may be repeated",
    )
    add(
        "--compare-spin",
        type=spin_length,
        action="append",
        default=[],
        metavar="MICROSECONDS",
        help="also run the library with this RSRS_SPIN_US in the same rounds; may be repeated",
    )
    add(
        "--skip",
        action="append",
        default=[],
        metavar="NAME",
        help="rows to leave out; may be repeated",
    )
    add("--json", type=Path, default=TARGET / "bench" / "results.json", help="where to write")
    add("--chart", type=Path, default=TARGET / "bench" / "chart.svg", help="where to draw")
    add("--strict", action="store_true", help="exit with 1 also when a target is missed")
    arguments = parser.parse_args()

    def matches(name: str) -> set[str]:
        found = {row.name for row in ROWS if f"{row.name}-".startswith(f"{name}-")}
        return found or parser.error(f"no row is named {name}; see --list")

    chosen = {found for name in arguments.names for found in matches(name)}
    arguments.rows = [row for row in ROWS if row.name in chosen or not chosen]
    skipped = {found for name in arguments.skip for found in matches(name)}
    arguments.rows = [row for row in arguments.rows if row.name not in skipped]
    arguments.spins = {f"spin {length} µs": length for length in arguments.compare_spin}
    labels = [*(label for label, _ in arguments.compare), *arguments.spins]
    for label in labels:
        if labels.count(label) > 1 or any(label in row.variants for row in ROWS):
            parser.error(f"the label {label} is taken")
    for library in (arguments.library, *dict(arguments.compare).values()):
        if not arguments.list and not library.is_file():
            parser.error(f"there is no library at {library}")
    allowed = os.sched_getaffinity(0)
    arguments.cpus = tuple(arguments.cpus or sorted(allowed)[:2])
    if not arguments.list and len(allowed.intersection(arguments.cpus)) != 2:
        parser.error(f"two different CPUs are needed, out of {sorted(allowed)}")
    return arguments


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def measure(row: Row, rig: Rig, rounds: int, others: dict[str, Rig]) -> Outcome:
    emulated = row.needs_rdma and not os.environ.get("TEST_RDMA_ADDRESS")
    title = f"{row.title} (emulated)" if emulated else row.title
    runs = {name: (variant, rig) for name, variant in row.variants.items()}
    judged = list(row.variants.values())[1]
    runs |= {label: (judged, other) for label, other in others.items()}
    samples: dict[str, list[Sample]] = {name: [] for name in runs}
    try:
        for index in range(rounds):
            # The order alternates, so that a drifting machine favours no variant.
            for name in list(runs)[:: -1 if index % 2 else 1]:
                show_progress(f"{row.name}: round {index + 1} of {rounds}: {name}")
                variant, its_rig = runs[name]
                samples[name].append(variant(replace(its_rig, variant=(row.name, name))))
    except Unavailable as reason:
        return Outcome(row.name, title, row.unit, samples, [], skipped=str(reason))
    except (AssertionError, OSError) as error:
        return Outcome(row.name, title, row.unit, samples, [], str(error) or repr(error))
    finally:
        show_progress("")
    verdicts = [judge(target, samples) for target in row.targets]
    return Outcome(row.name, title, row.unit, samples, verdicts)


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    kernel = platform.release().partition("-")[0]
    return f"{model[1] if model else platform.machine()}, Linux {kernel}"


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(f"Wrote {path}")


def main() -> int:
    arguments = parse_arguments()
    if arguments.list:
        print("\n".join(f"{row.name:<22}{row.title}" for row in arguments.rows))
        return 0

    caption = f"Medians of {arguments.rounds} rounds on {describe_machine()}"
    print(f"{caption}; ± is half the range\n", flush=True)
    outcomes = []
    with contextlib.ExitStack() as stack:
        rig = Rig(arguments.library.resolve(), arguments.cpus, arguments.seconds, stack)
        others = {label: replace(rig, library=library) for label, library in arguments.compare}
        for label, length in arguments.spins.items():
            others[label] = replace(rig, settings=SETTINGS | {"RSRS_SPIN_US": length})
        for row in arguments.rows:
            outcomes.append(measure(row, rig, arguments.rounds, others))
            print(report.as_text(outcomes[-1]), flush=True)

    method = {name: getattr(arguments, name) for name in ("rounds", "seconds", "cpus")}
    method |= {
        "settings": SETTINGS,
        "compared": {label: str(it) for label, it in arguments.compare},
    }
    results = {"machine": describe_machine(), **method, "rows": list(map(report.as_json, outcomes))}
    write(arguments.json, json.dumps(results, indent=2) + "\n")
    write(arguments.chart, chart.draw(outcomes, caption))
    failed = [each.name for each in outcomes if each.error]
    missed = [each.name for each in outcomes if not all(v.met for v in each.verdicts)]
    print(f"Failed: {', '.join(failed) or 'none'}. Missed: {', '.join(missed) or 'none'}.")
    return int(bool(failed or (missed and arguments.strict)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
