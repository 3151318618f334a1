"""Reads what the library logs at RSRS_LOG=info, to tell which path carried the bytes."""

import re
from dataclasses import dataclass

PATHS = ("tcp", "shm", "rdma")
LINE = re.compile(r"rsrs\[(\d+)\] info: (connection|closed) (\S+) -> (\S+) (path=.*)")


@dataclass(frozen=True)
class Event:
    """A change of path (`connection`) or the end of a connection (`closed`)."""

    pid: int
    kind: str
    source: str
    destination: str
    fields: dict[str, str]

    @property
    def path(self) -> str:
        return self.fields["path"]

    @property
    def reason(self) -> str | None:
        return self.fields.get("reason")

    def bytes_on(self, path: str) -> int:
        return sum(int(self.fields.get(f"{path}_{way}", 0)) for way in ("sent", "received"))


class Log:
    def __init__(self, text: str) -> None:
        self.text = text
        self.events = [
            Event(int(pid), kind, source, destination, dict(re.findall(r"(\w+)=(\S+)", fields)))
            for pid, kind, source, destination, fields in LINE.findall(text)
        ]
        self.closed = [event for event in self.events if event.kind == "closed"]

    @property
    def paths(self) -> set[str]:
        return {event.path for event in self.events}

    @property
    def reasons(self) -> set[str]:
        return {event.reason for event in self.events if event.reason}

    def bytes_on(self, path: str) -> int:
        """Bytes sent and received on a path, over the connections that have closed."""
        return sum(event.bytes_on(path) for event in self.closed)

    def share(self, path: str) -> float:
        total = sum(map(self.bytes_on, PATHS))
        return self.bytes_on(path) / total if total else 0.0

    def assert_carried(self, path: str, share: float = 0.0) -> None:
        """The path carried bytes, and at least this share of all."""
        totals = {name: self.bytes_on(name) for name in PATHS}
        assert totals[path] > 0 and self.share(path) >= share, (
            f"wanted bytes on {path}, at least {share:.0%}; saw {totals}\n{self.text[-4000:]}"
        )

    def assert_only_tcp(self) -> None:
        """No connection left TCP. An empty log passes: a quiet connection need not be logged."""
        fast_bytes = self.bytes_on("shm") + self.bytes_on("rdma")
        assert self.paths <= {"tcp"} and not fast_bytes, f"left TCP:\n{self.text[-4000:]}"
