"""Ends that run in a cgroup or a network namespace of the benchmark's own. Both need root."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from support.ends import End
from support.host import Command, Host, Process

from .model import Unavailable

CGROUPS = Path("/sys/fs/cgroup")
PERIOD_US = 100_000
# Reserved for documentation, and known only inside the two namespaces.
SERVER_ADDRESS, CLIENT_ADDRESS = "192.0.2.1", "192.0.2.2"


@dataclass(frozen=True)
class ConfinedEnd(End):
    """Starts each command through another, which must exec it."""

    prefix: Command = ()

    def start(self, command: Command) -> Process:
        return super().start([*self.prefix, *command])


def confined(end: End, prefix: Command) -> End:
    return ConfinedEnd(end.host, end.preload, end.cpus, prefix)


@contextlib.contextmanager
def cpu_quota(cores: float) -> Iterator[Command]:
    """The prefix that joins a new cgroup. Its processes must end before the block does."""
    quota = int(cores * PERIOD_US)
    own = re.search(r"[:,]cpu(?:,[^:]*)?:/(.*)", Path("/proc/self/cgroup").read_text())
    if own:
        parent = CGROUPS / "cpu" / own[1]
        limits = {"cpu.cfs_period_us": str(PERIOD_US), "cpu.cfs_quota_us": str(quota)}
    else:
        # In version 2, only the root may hold both processes and children with controllers.
        parent, limits = CGROUPS, {"cpu.max": f"{quota} {PERIOD_US}"}
    group = parent / f"rsrs-bench-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            for name, value in limits.items():
                (group / name).write_text(value)
        except OSError as error:
            raise Unavailable(f"no cgroup with a CPU quota: {error}") from error
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]


def two_namespaces(host: Host) -> tuple[Command, Command]:
    """The prefixes of a server and a client with a veth pair between them, until `host` is left."""
    if host.start(["unshare", "--net", "true"]).wait():
        raise Unavailable("no permission to make a network namespace")
    hold = ["unshare", "--net", "sh", "-c", "echo ready; exec sleep 86400"]
    holders = host.start(hold), host.start(hold)
    for holder in holders:
        holder.wait_for_output("ready")
    server, client = (["nsenter", "--net", "--target", str(each.pid)] for each in holders)
    pair = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
    host.run([*server, *pair.split()])
    for enter, address in ((server, SERVER_ADDRESS), (client, CLIENT_ADDRESS)):
        script = f"ip address add {address}/24 dev wire; ip link set wire up; ip link set lo up"
        host.run([*enter, "sh", "-ec", script])
    return server, client
