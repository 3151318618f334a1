"""Runs each workload on its baseline and on the library in turn, pinned, and judges the medians.

The exit status is 1 if a check of a result or a path failed.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import sys
from pathlib import Path

from support.project import LIBRARY, TARGET

from . import chart, report
from .model import Outcome, Sample, judge
from .rig import Rig
from .rows import ROWS, Row


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="rows to run, or their first words (default: all)")
    add("--list", action="store_true", help="name the rows and exit")
    add("--rounds", type=positive, default=5, help="runs of each variant (default: 5)")
    add("--seconds", type=positive, default=2, help="rough length of a run (default: 2)")
    add("--cpus", type=int, nargs=2, metavar=("SERVER", "CLIENT"), help="default: the first two")
    add("--library", type=Path, default=LIBRARY, help="another build to measure")
    add("--json", type=Path, default=TARGET / "bench" / "results.json", help="where to write")
    add("--chart", type=Path, default=TARGET / "bench" / "chart.svg", help="where to draw")
    add("--strict", action="store_true", help="exit with 1 also when a target is missed")
    arguments = parser.parse_args()

    def matches(name: str) -> set[str]:
        found = {row.name for row in ROWS if f"{row.name}-".startswith(f"{name}-")}
        return found or parser.error(f"no row is named {name}; see --list")

    chosen = {found for name in arguments.names for found in matches(name)}
    arguments.rows = [row for row in ROWS if row.name in chosen or not chosen]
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


def measure(row: Row, rig: Rig, rounds: int) -> Outcome:
    emulated = row.name.startswith("rstream") and not os.environ.get("TEST_RDMA_ADDRESS")
    title = f"{row.title} (emulated)" if emulated else row.title
    samples: dict[str, list[Sample]] = {name: [] for name in row.variants}
    try:
        for index in range(rounds):
            # The order alternates, so that a drifting machine favours no variant.
            for name in list(row.variants)[:: -1 if index % 2 else 1]:
                show_progress(f"{row.name}: round {index + 1} of {rounds}: {name}")
                samples[name].append(row.variants[name](rig))
    except (AssertionError, OSError) as error:
        return Outcome(row.name, title, row.unit, samples, [], str(error) or repr(error))
    finally:
        show_progress("")
    verdicts = [judge(target, samples) for target in row.targets]
    return Outcome(row.name, title, row.unit, samples, verdicts)


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, Linux {platform.release()}"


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
        for row in arguments.rows:
            outcomes.append(measure(row, rig, arguments.rounds))
            print(report.as_text(outcomes[-1]), flush=True)

    method = {name: getattr(arguments, name) for name in ("rounds", "seconds", "cpus")}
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
