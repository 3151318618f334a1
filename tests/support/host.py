"""A machine that runs commands, the same way whether it is this one or a guest."""

import contextlib
import itertools
import shlex
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM
from typing import Self

from .agent import Agent
from .log import Log
from .project import LIBRARY

HANG_LIMIT = 120.0
LARGEST_RDMA_PACKET = 4096

Command = Sequence[object]
Environment = Mapping[str, object]


def wait_until(condition: Callable[[], object], what: str, timeout: float = HANG_LIMIT) -> None:
    """Polls for a state of another program that announces it in no other way."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)


@dataclass
class Process:
    """A started command. Its standard output and error go to one file."""

    agent: Agent
    pid: int
    command: str
    output_file: str

    @property
    def output(self) -> str:
        return self.agent.read(self.output_file)

    @property
    def running(self) -> bool:
        return self.agent.wait(self.pid, 0) is None

    def describe(self) -> str:
        return f"`{self.command}` (pid {self.pid}) printed:\n{self.output[-6000:]}"

    def wait(self, timeout: float = HANG_LIMIT) -> int:
        """The exit status, or minus the fatal signal. A hang is a failure."""
        status = self.agent.wait(self.pid, timeout)
        assert status is not None, f"still running after {timeout} s: {self.describe()}"
        return status

    def finish(self, timeout: float = HANG_LIMIT) -> str:
        """Waits for success and returns the output."""
        status = self.wait(timeout)
        assert status == 0, f"exit status {status}: {self.describe()}"
        return self.output

    def signal(self, number: int) -> None:
        self.agent.signal(self.pid, number)

    def stop(self, number: int = SIGTERM) -> int:
        self.signal(number)
        return self.wait()

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        """Like `wait_until`, but gives up as soon as the process has ended."""
        wait_until(lambda: condition() or not self.running, f"{what} of `{self.command}`")
        assert condition(), f"ended before {what}: {self.describe()}"

    def wait_for_output(self, text: str) -> None:
        self.wait_until(lambda: text in self.output, f"the output {text!r}")

    def wait_for_port(self, port: int, *, rdma: bool = False) -> None:
        """Waits for a listener in the TCP port space, or else in the RDMA one."""
        listens = self.agent.listens_on_rdma if rdma else self.agent.listens_on_tcp
        self.wait_until(lambda: listens(port), f"a listener on port {port}")


@dataclass
class Preload:
    """The environment that loads the library, and the log that its processes write."""

    agent: Agent
    env: dict[str, str]

    def log(self) -> Log:
        return Log(self.agent.read(self.env["RSRS_LOG_FILE"]))


class Host:
    """Owns a scratch folder and the processes that it started; leaving it removes both."""

    def __init__(
        self,
        agent: Agent,
        address: str = "127.0.0.1",
        address6: str | None = "::1",
        library: Path = LIBRARY,
    ) -> None:
        self.agent = agent
        self.address = address
        self.address6 = address6
        self.library = library
        self.folder = Path(agent.make_folder())
        self.processes: list[Process] = []
        self.preloads: list[Preload] = []
        self._serial = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.processes):
            # SIGTERM first, so that a server can end children that have left its process group.
            process.signal(SIGTERM)
            self.agent.wait(process.pid, 2)
            self.agent.reap(process.pid)
        self.agent.remove_folder(str(self.folder))

    def start(
        self, command: Command, env: Environment | None = None, cwd: Path | None = None
    ) -> Process:
        argv = [str(word) for word in command]
        settings = {name: str(value) for name, value in (env or {}).items()}
        output = str(self.folder / f"output-{next(self._serial)}")
        pid = self.agent.spawn(argv, settings, str(cwd or self.folder), output)
        self.processes.append(Process(self.agent, pid, shlex.join(argv), output))
        return self.processes[-1]

    def run(
        self,
        command: Command,
        env: Environment | None = None,
        cwd: Path | None = None,
        timeout: float = HANG_LIMIT,
    ) -> str:
        """Runs a command that must succeed, and returns its output."""
        return self.start(command, env, cwd).finish(timeout)

    def serve(
        self, command: Command, port: int, env: Environment | None = None, *, rdma: bool = False
    ) -> Process:
        """Starts a server and waits until it listens."""
        server = self.start(command, env)
        server.wait_for_port(port, rdma=rdma)
        return server

    def preload(self, **settings: object) -> Preload:
        """An environment with the library, the given settings and a log of its own."""
        log = self.write(f"log-{next(self._serial)}", "", mode=0o666)
        env = {"LD_PRELOAD": self.library, "RSRS_LOG": "info", "RSRS_LOG_FILE": log} | settings
        self.preloads.append(Preload(self.agent, {name: str(env[name]) for name in env}))
        return self.preloads[-1]

    def free_port(self) -> int:
        return self.agent.free_port()

    def read(self, path: Path | str) -> str:
        return self.agent.read(str(self.folder / path))

    def write(self, name: str, text: str, mode: int = 0o644) -> Path:
        path = self.folder / name
        self.agent.write(str(path), text, mode)
        return path

    def counters(self) -> dict[str, int]:
        """The counters of the host's RDMA devices, summed by name."""
        return self.agent.counters()

    def rdma_packets_sent(self) -> int:
        counters = self.counters()
        names = [name for name in ("sent_pkts", "port_xmit_packets") if name in counters]
        assert names, f"the device counts no packets; it has {sorted(counters)}"
        return counters[names[0]]

    @contextlib.contextmanager
    def sending_rdma(self, size: float = 0, packets: int = 1) -> Iterator[None]:
        """Has the device confirm that it sent so many bytes and packets meanwhile."""
        if not self.counters():
            warnings.warn("the device has no counters to confirm the traffic", stacklevel=1)
            yield
            return
        before = self.rdma_packets_sent()
        yield
        sent, least = self.rdma_packets_sent() - before, max(packets, size / LARGEST_RDMA_PACKET)
        assert sent >= least, f"the device sent {sent} packets, too few for {least:.0f}"

    def report(self) -> str:
        """What to show when a test has failed."""
        outputs = [process.describe() for process in self.processes[-8:]]
        logs = [f"library log:\n{preload.log().text[-6000:]}" for preload in self.preloads[-4:]]
        return "\n".join(outputs + logs)
