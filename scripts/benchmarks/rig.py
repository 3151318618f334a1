"""Where a workload runs: its hosts, CPUs and helper programs, and the meter around it."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from support import guests
from support.agent import Agent
from support.apps.result import Result
from support.ends import End, Ends, Server
from support.host import Host
from support.project import TARGET

from .model import Sample


@functools.cache
def tool(name: str) -> Path:
    """Builds one of the C programs in this folder."""
    program = TARGET / "bench" / name
    program.parent.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run(["gcc", "-O2", "-Wall", "-Wextra", source, "-o", program], check=True)
    return program


@dataclass
class Rig:
    library: Path
    cpus: tuple[int, int]
    seconds: int
    # Keeps the guests up, once they have been asked for.
    stack: contextlib.ExitStack

    @functools.cached_property
    def agent(self) -> Agent:
        return Agent()

    @functools.cached_property
    def rdma_machines(self) -> tuple[guests.Machine, guests.Machine]:
        if address := os.environ.get("TEST_RDMA_ADDRESS"):
            return (guests.Machine(self.agent, address, None),) * 2
        return self.stack.enter_context(guests.boot(os.environ.get("RDMA_VM_DEVICE", "rxe")))

    def host(self) -> Host:
        return Host(self.agent, library=self.library)

    @contextlib.contextmanager
    def ends(self, preloaded: str, shared: str | None = None, **settings: object) -> Iterator[Ends]:
        """Two local ends, each on its own CPU unless `shared` lists CPUs for both."""
        with self.host() as host:
            free = Ends.on(host, host, preloaded, **settings)
            server, client = (shared or str(cpu) for cpu in self.cpus)
            yield Ends(
                End(host, free.server.preload, server), End(host, free.client.preload, client)
            )


def fast_share(ends: Ends, *, only_promoted: bool = False) -> float:
    """Checks the path. Where the reader mostly sleeps, the bytes rightly stay in the kernel."""
    if only_promoted and ends.client.preload:
        assert "shm" in ends.client.log().paths, "the connection was not promoted"
    elif ends.server.preload and ends.client.preload:
        ends.client.log().assert_carried("shm")
    else:
        ends.assert_only_tcp()
    return ends.client.log().share("shm")


def metered(ends: Ends, server: Server, load: Callable[[], Result]) -> Sample:
    """Runs the load. The CPU time is that of whole processes, with the generator's start-up."""
    host = ends.client.host
    known, server_cpu = len(host.processes), -host.agent.cpu_seconds(server.process.pid)
    result = load()
    server_cpu += host.agent.cpu_seconds(server.process.pid)
    client_cpu = sum(host.agent.cpu_seconds(each.pid) for each in host.processes[known:])
    scale = 1e6 / result.operations
    cpu_us, server_cpu_us = (server_cpu + client_cpu) * scale, server_cpu * scale
    return Sample(result.rate, result.latency_us, result.p99_us, cpu_us, server_cpu_us)
