"""Two guests with an RDMA device each, driven through their agents."""

import contextlib
import functools
import json
import os
import shlex
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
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

    def __init__(self, connection: socket.socket, last_words: Callable[[], str]) -> None:
        self.lost = False
        self._connection = connection
        self._last_words = last_words
        self._replies = connection.makefile()
        self._unanswered = 1  # The agent sends one line when it starts.

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            with self._explaining_loss():
                self._connection.sendall(json.dumps([method, *arguments]).encode() + b"\n")
            self._unanswered += 1
            return self.receive(ANSWER_LIMIT + (arguments[1] if method == "wait" else 0))

        return call

    def receive(self, timeout: float) -> Any:
        """The reply to the last request. Those to interrupted calls are dropped."""
        self._connection.settimeout(timeout)
        while self._unanswered:
            with self._explaining_loss():
                if not (line := self._replies.readline()):
                    raise OSError("it has stopped")
            self._unanswered -= 1
        reply = json.loads(line)
        if "error" in reply:
            raise OSError(reply["error"])
        return reply["result"]

    @contextlib.contextmanager
    def _explaining_loss(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.lost = True
            raise OSError(f"a guest does not answer: {error}\n{self._last_words()}") from None


def _last_words(folder: Path, vm: subprocess.Popen[bytes]) -> str:
    """The console shows the end of an agent or of QEMU, and a kernel's log shows its crash."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        vm.wait(5)  # So that its last output reaches the console.
    logs = [*sorted(folder.glob("kernel*.log")), folder / "console"]
    return "".join(f"{log.name}:\n{log.read_text(errors='replace')[-8000:]}" for log in logs)


def _accept(listener: socket.socket, vm: subprocess.Popen[bytes]) -> socket.socket:
    listener.settimeout(1)
    for _ in range(BOOT_LIMIT):
        if vm.poll() is not None:
            break
        with contextlib.suppress(TimeoutError):
            return listener.accept()[0]
    raise OSError("QEMU did not start")


@contextlib.contextmanager
def boot(device: str = "rxe", *, in_turns: bool = False) -> Iterator[tuple[Machine, Machine]]:
    """Guests see this machine's files, but not later changes to them: build first.

    With `in_turns`, only one CPU of a guest runs at a time. scripts/rdma-vm says why.
    """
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
            "RDMA_VM_IN_TURNS": str(int(in_turns)),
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
        last_words = functools.partial(_last_words, folder, vm)
        try:
            connections = [stack.enter_context(_accept(each, vm)) for each in listeners]
        except OSError as error:
            raise OSError(f"{error}\n{last_words()}") from None
        remotes = [RemoteAgent(each, last_words) for each in connections]
        for remote in remotes:
            remote.receive(BOOT_LIMIT)
        first, second = (
            Machine(cast(Agent, remote), f"192.0.2.{number}", f"2001:db8::{number}")
            for number, remote in enumerate(remotes, 1)
        )
        yield first, second


class Guests:
    """Keeps one pair for many tests. The loss of a guest fails only the test that was using it."""

    def __init__(self, device: str, prepare: Callable[[Machine], None]) -> None:
        self._device = device
        self._prepare = prepare
        self._stack = contextlib.ExitStack()
        self._booted: tuple[Machine, Machine] | None = None
        self._in_turns = False
        self._boot_failed = False

    def machines(self, *, in_turns: bool) -> tuple[Machine, Machine]:
        if self._boot_failed:
            raise OSError("the guests did not boot for an earlier test")
        if self._booted and in_turns == self._in_turns:
            agents = [cast(RemoteAgent, machine.agent) for machine in self._booted]
            if not any(each.lost for each in agents):
                return self._booted
        self.close()
        try:
            machines = self._stack.enter_context(boot(self._device, in_turns=in_turns))
        except OSError:
            self._boot_failed = True
            raise
        for machine in machines:
            self._prepare(machine)
        self._booted, self._in_turns = machines, in_turns
        return machines

    def close(self) -> None:
        self._booted = None
        self._stack.close()
