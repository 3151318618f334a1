"""The rsrs command, and processes for it to look at."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .host import Command, Environment, Host, Process
from .programs import PROGRAMS

PYTHON = ["/usr/bin/python3", "-I", "-S"]
# What runs in here sees no other process, segment or socket.
CONTAINER = ["unshare", "-inpf", "--mount-proc", "--kill-child"]
Row = dict[str, Any]


def tool(host: Host) -> Path:
    return host.library.with_name("rsrs")


def rsrs(host: Host, *words: object, env: Environment | None = None) -> tuple[int, str]:
    """The exit status and the output."""
    process = host.start([tool(host), *words], env)
    return process.wait(), process.output


def stat(host: Host, *pid: int, command: Command | None = None) -> list[Row]:
    rows: list[Row] = json.loads(host.run([*(command or [tool(host)]), "stat", "--json", *pid]))
    return rows


def metrics(host: Host, pid: int) -> dict[str, float]:
    """The totals of a process, by their names without the prefix, and by their last label."""
    text = host.run([tool(host), "stat", "--prometheus", "--summary", pid])
    sample = r'^rsrs_process_(\w+?)(?:_total)?\{.*?(?:,(?:path|reason)="(.*)")?\} (\S+)$'
    found = re.findall(sample, text, re.MULTILINE)
    return {f"{name} {label}".strip(): float(value) for name, label, value in found}


def as_user(uid: int) -> Command:
    assert os.geteuid() == 0, "changing the user needs root"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


@dataclass
class Scene:
    """A process of tests/programs/scenes.py, and the socket that it has prepared."""

    host: Host
    process: Process
    pid: int
    fd: int
    info: Row | None

    @property
    def row(self) -> Row:
        rows = stat(self.host, self.pid)
        matching = [row for row in rows if row["fd"] == self.fd]
        assert len(matching) == 1, f"descriptor {self.fd} in {rows}"
        return matching[0]

    def assert_stat_equals_info(self) -> None:
        row = self.row
        assert self.info and {name: row[name] for name in self.info} == self.info, (row, self.info)


def scenes(host: Host, process: Process, count: int = 1) -> list[Scene]:
    def lines() -> list[str]:
        return re.findall(r'^\{"pid".*\n', process.output, re.MULTILINE)

    process.wait_until(lambda: len(lines()) == count, "the scene")
    return [Scene(host, process, **json.loads(line)) for line in lines()]


def stage(host: Host, *words: object, prefix: Command = (), **settings: object) -> Process:
    """Starts a scene by its name and arguments. The log stays off, as it would for an operator."""
    name, *arguments = words
    address = settings.pop("address", host.address)
    command = [*prefix, *PYTHON, PROGRAMS / "scenes.py", name, address, *arguments]
    return host.start(command, {"LD_PRELOAD": host.library, **settings})


def scene(host: Host, *words: object, prefix: Command = (), **settings: object) -> Scene:
    return scenes(host, stage(host, *words, prefix=prefix, **settings))[0]
