"""Where a workload runs: its hosts, CPUs and helper programs, and the meter around it."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

from support import guests
from support.agent import Agent
from support.apps.result import Result, number
from support.ends import End, Ends
from support.host import Host, Process
from support.project import TARGET

from .model import Sample

T = TypeVar("T")

# The caller's settings. Those of a row take precedence.
SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("RSRS_")}
# With one of these, the log does not show the path, or the path may rightly be another.
PATH_IS_CHECKED = SETTINGS.keys().isdisjoint(
    ("RSRS_LOG", "RSRS_LOG_FILE", "RSRS_TRANSPORTS", "RSRS_ONLY", "RSRS_EXCEPT")
)


@functools.cache
def tool(name: str) -> Path:
    """Builds one of the C programs in this folder."""
    program = TARGET / "bench" / name
    program.parent.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run(
        ["gcc", "-O2", "-Wall", "-Wextra", "-pthread", source, "-o", program], check=True
    )
    return program


@dataclass
class Rig:
    library: Path
    cpus: tuple[int, int]
    seconds: int
    # Keeps what lasts for the whole run, such as the guests.
    stack: contextlib.ExitStack
    agent: Agent = field(default_factory=Agent)
    settings: dict[str, str] = field(default_factory=SETTINGS.copy)
    kept: dict[Hashable, object] = field(default_factory=dict)
    # Tells this row's variant from all others.
    variant: Hashable = None

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave the first time in this run."""
        if key not in self.kept:
            self.kept[key] = make()
        return cast(T, self.kept[key])

    @property
    def rdma_machines(self) -> tuple[guests.Machine, guests.Machine]:
        if address := os.environ.get("TEST_RDMA_ADDRESS"):
            return (guests.Machine(self.agent, address, None),) * 2
        device = os.environ.get("RDMA_VM_DEVICE", "rxe")
        return self.once("guests", lambda: self.stack.enter_context(guests.boot(device)))

    def host(self) -> Host:
        return Host(self.agent, library=self.library)

    @contextlib.contextmanager
    def ends(
        self, preloaded: str, shared: str | None = None, *, pinned: bool = True, **settings: object
    ) -> Iterator[Ends]:
        """Two local ends. Pinned, each has its own CPU unless `shared` lists CPUs for both."""
        with self.host() as host:
            free = Ends.on(host, host, preloaded, **(self.settings | settings))
            server, client = ((shared or str(cpu)) if pinned else None for cpu in self.cpus)
            yield Ends(
                End(host, free.server.preload, server), End(host, free.client.preload, client)
            )


def seen_share(end: End) -> float | None:
    """The share of an ended client's bytes that went through shared memory, warm-up included."""
    log = end.log()
    return log.share("shm") if log.closed else None


def fast_share(ends: Ends, *, only_promoted: bool = False) -> float | None:
    """Checks the path. Where the reader mostly sleeps, the bytes may stay in the kernel."""
    if not PATH_IS_CHECKED:
        return seen_share(ends.client)
    if only_promoted and ends.client.preload:
        assert "shm" in ends.client.log().paths, "the connection was not promoted"
    elif ends.server.preload and ends.client.preload:
        ends.client.log().assert_carried("shm")
    else:
        ends.assert_only_tcp()
    return seen_share(ends.client)


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for each in lists for child in each.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def printed(output: str) -> Sample:
    """What one of the C programs has measured."""
    rate, median, p99, p999, cpu = (
        number(rf"{name} (\S+)", output)
        for name in ("rate", "median_us", "p99_us", "p999_us", "cpu_us")
    )
    return Sample(rate, median, p99, cpu, p999_us=p999)


def metered(host: Host, servers: Sequence[Process], load: Callable[[], Result]) -> Sample:
    """Runs the load. The CPU time is that of whole processes, with the generator's start-up."""

    def cpu_seconds(processes: Sequence[Process]) -> float:
        return sum(host.agent.cpu_seconds(each.pid) for each in processes)

    known, server_cpu = len(host.processes), -cpu_seconds(servers)
    result = load()
    server_cpu += cpu_seconds(servers)
    scale = 1e6 / result.operations
    cpu_us = (server_cpu + cpu_seconds(host.processes[known:])) * scale
    return Sample(
        result.rate,
        result.latency_us,
        result.p99_us,
        cpu_us,
        server_cpu * scale,
        p999_us=result.p999_us,
    )
