"""Rewrites the table of docs/software.md, from runs on kernel TCP and under the library."""

import argparse
import os
import re
import statistics
from pathlib import Path

from support import software
from support.agent import Agent
from support.ends import Ends
from support.host import Host
from support.project import LIBRARY, ROOT
from support.software import WORKLOADS, Workload

from .__main__ import describe_machine

PAGE = ROOT / "docs" / "software.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
HEADER = ["| Program | Version | Bytes off TCP | Gain | Settings |", "|---|---|---|---|---|"]


def measure(workload: Workload, agent: Agent, library: Path, preloaded: str) -> tuple[float, float]:
    """The rate, and the share of shared memory on the hop that has the least."""
    with Host(agent, library=library) as host:
        ends = Ends.on(host, host, preloaded)
        run = workload.run(ends, workload.rounds)
        return run.rate, min(software.share(ends, port, "shm") for port in run.ports)


def row(workload: Workload, library: Path, runs: int) -> str:
    agent = Agent()
    with Host(agent) as host:
        version = re.findall(r"\d+(?:\.\d+)+", host.run(workload.version))[0]
    gains, shares = [], []
    for _ in range(runs):
        kernel_rate, _ = measure(workload, agent, library, "neither")
        rate, share = measure(workload, agent, library, "both")
        gains.append(rate / kernel_rate)
        shares.append(share)
    share, gain = statistics.median(shares), statistics.median(gains)
    return f"| {workload.title} | {version} | {int(100 * share)}% | {gain:.1f}x | none |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/software", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"only print these rows: {', '.join(WORKLOADS)}")
    parser.add_argument("--library", type=Path, default=LIBRARY, help="the librsrs.so to measure")
    parser.add_argument("--runs", type=int, default=1, help="report the median of so many")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    lines = list(HEADER)
    for name in arguments.names or WORKLOADS:
        lines.append(row(WORKLOADS[name], arguments.library.resolve(), arguments.runs))
        print(lines[-1], flush=True)
    if not arguments.names:
        runs = "One run" if arguments.runs == 1 else f"Medians of {arguments.runs} runs"
        lines += ["", f"{runs} on {os.cpu_count()} cores of {describe_machine()}.", ""]
        PAGE.write_text(TABLE.sub(lambda _: "\n".join(lines), PAGE.read_text()))
        print(f"Wrote {PAGE}")


if __name__ == "__main__":
    main()
