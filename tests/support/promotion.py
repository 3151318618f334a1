"""The roles of tests/c/promotion: an echo server, and clients that verify every byte."""

import signal
from collections.abc import Sequence

from .ends import End
from .host import Process
from .suites import Suite

SUITE = Suite("promotion")
TCP, SHM, RDMA = range(3)
LONG = 1800


def role(name: str, *arguments: object) -> list[object]:
    return [SUITE.binary, "--role", name, *arguments]


class Echo:
    """Ends by itself after so many connections."""

    def __init__(
        self, end: End, connections: int = 1, address: str | None = None, port: int | None = None
    ) -> None:
        self.target = [address or end.host.address, port or end.host.free_port()]
        self.process = end.start(role("echo", *self.target, connections))
        self.process.wait_for_output("listening")


class Sink:
    """Verifies one connection's bytes, and never writes."""

    def __init__(self, end: End) -> None:
        self.target = [end.host.address, end.host.free_port()]
        self.process = end.start(role("sink", *self.target))
        self.process.wait_for_output("listening")


class Steady:
    """A transfer that goes on until it is told to finish."""

    def __init__(self, end: End, server: Echo | Sink, prefix: Sequence[object] = ()) -> None:
        if isinstance(server, Sink):
            prefix = [*prefix, "env", "TEST_ONE_WAY=1"]
        self.process: Process = end.start([*prefix, *role("steady", *server.target)])

    def wait_for(self, path: int, reason: str = "") -> None:
        """Waits until it has moved more bytes, and is then on this path."""
        self.wait_for_progress(f"path {path} reason={reason}")

    def wait_for_progress(self, line: str = "path") -> None:
        seen = len(self.process.output)
        self.process.wait_until(lambda: line in self.process.output[seen:], line)

    def fork(self) -> None:
        """Has it fork a child that exits at once, which ends its RDMA link."""
        self.process.signal(signal.SIGUSR2)
        self.process.wait_for_output("forked")

    def rest(self) -> None:
        """Has it fall idle, until `resume`."""
        self.process.signal(signal.SIGALRM)
        self.process.wait_for_output("resting")

    def resume(self) -> None:
        self.process.signal(signal.SIGALRM)

    def finish(self) -> None:
        self.process.signal(signal.SIGUSR1)
        assert "verified" in self.process.finish()
