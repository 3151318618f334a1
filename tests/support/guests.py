"""Two guests with an RDMA device each, booted once and driven through their agents."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from . import agent
from .agent import Agent
from .host import Host
from .project import ROOT

# The first boot also downloads a kernel, and may compile a driver.
BOOT_LIMIT = 600
# How much longer than asked a guest may take to answer before it counts as dead.
ANSWER_LIMIT = 120


@dataclass(frozen=True)
class Machine:
    """A machine with an RDMA device, and the device's addresses."""

    agent: Agent
    address: str
    address6: str | None

    def host(self, library: Path) -> Host:
        return Host(self.agent, self.address, self.address6, library)


class RemoteAgent:
    """Forwards each method of `Agent` to a guest."""

    def __init__(self, connection: socket.socket, kernel_log: Path) -> None:
        self._connection = connection
        self._kernel_log = kernel_log
        self._replies = connection.makefile()
        self._unanswered = 1  # The agent sends one line when it starts.

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            self._connection.sendall(json.dumps([method, *arguments]).encode() + b"\n")
            self._unanswered += 1
            return self.receive(ANSWER_LIMIT + (arguments[1] if method == "wait" else 0))

        return call

    def receive(self, timeout: float) -> Any:
        """The reply to the last request. Those to interrupted calls are dropped."""
        self._connection.settimeout(timeout)
        while self._unanswered:
            line = self._replies.readline()
            if not line:
                last_words = self._kernel_log.read_text(errors="replace")[-8000:]
                raise OSError(f"the guest has stopped; its kernel's log:\n{last_words}")
            self._unanswered -= 1
        reply = json.loads(line)
        if "error" in reply:
            raise OSError(reply["error"])
        return reply["result"]


def _accept(listener: socket.socket, vm: subprocess.Popen[bytes]) -> socket.socket:
    listener.settimeout(1)
    for _ in range(BOOT_LIMIT):
        if vm.poll() is not None:
            break
        with contextlib.suppress(TimeoutError):
            return listener.accept()[0]
    raise OSError("QEMU did not start")


@contextlib.contextmanager
def boot(device: str = "rxe") -> Iterator[tuple[Machine, Machine]]:
    """Guests see this machine's files, but not later changes to them: build first."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rsrs-vm-")))
        listeners = [
            stack.enter_context(
                socket.create_server(str(folder / f"control{number}"), family=socket.AF_UNIX)
            )
            for number in (1, 2)
        ]
        # An agent ends when its connection does, and the guests with it, even if we are killed.
        command = f'/usr/bin/python3 -I -S {shlex.quote(agent.__file__)} "$CONTROL"'
        settings = {
            "RDMA_VM_DEVICE": device,
            "RDMA_VM_OUT": str(folder),
            "RDMA_VM_CONTROL": str(folder / "control"),
            "RDMA_VM_TIMEOUT": "0",
        }
        vm = subprocess.Popen(
            [ROOT / "scripts" / "rdma-vm", command, command],
            env=os.environ | settings,
            stdout=stack.enter_context(open(folder / "console", "ab")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(vm.wait)
        stack.callback(vm.terminate)
        try:
            remotes = [
                RemoteAgent(stack.enter_context(_accept(each, vm)), folder / f"kernel{number}.log")
                for number, each in enumerate(listeners, 1)
            ]
            for remote in remotes:
                remote.receive(BOOT_LIMIT)
        except OSError as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                vm.wait(5)  # So that its last output reaches the log.
            logs = [folder / "console", *sorted(folder.glob("kernel*.log"))]
            console = "".join(log.read_text(errors="replace")[-3000:] for log in logs)
            raise OSError(f"the guests did not boot: {error}\n{console}") from error
        first, second = (
            Machine(cast(Agent, remote), f"192.0.2.{number}", f"2001:db8::{number}")
            for number, remote in enumerate(remotes, 1)
        )
        yield first, second
