"""Containers made of namespaces, on a node that is a network namespace too."""

import itertools
import shutil
from dataclasses import dataclass

from .host import Command, Host, Preload, Process
from .log import Log
from .programs import PROGRAMS
from .tool import PYTHON, as_user, tool

# The shell keeps the program from being process 1, which ignores signals from within.
ISOLATED = ["unshare", "-Ucimpf", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit', "sh"]


def address(subnet: int, number: int, ipv6: bool) -> str:
    return f"fd00:{subnet}::{number}" if ipv6 else f"10.0.{subnet}.{number}"


@dataclass
class Network:
    host: Host
    pid: int
    # Runs before whatever enters.
    prefix: Command = ()

    @classmethod
    def create(cls, host: Host) -> "Network":
        script = "sysctl -qw net.ipv6.conf.default.accept_dad=0; ip link set lo up; echo up"
        holder = host.start(["unshare", "-n", "sh", "-ec", f"{script}; exec sleep infinity"])
        holder.wait_for_output("up")
        return cls(host, holder.pid)

    @property
    def enter(self) -> Command:
        return [*self.prefix, "nsenter", "-n", "-t", self.pid]

    def run(self, script: str) -> str:
        return self.host.run([*self.enter, "sh", "-ec", script])

    def give_address(self, device: str, subnet: int, number: int) -> None:
        """Number 1 is the subnet's router."""
        script = f"ip link set dev {device} up"
        for ipv6, bits in (False, 24), (True, 64):
            script += f"; ip address add {address(subnet, number, ipv6)}/{bits} dev {device}"
            if number != 1:
                script += f"; ip route add default via {address(subnet, 1, ipv6)}"
        self.run(script)

    def attach(self, device: str, subnet: int, number: int) -> "Network":
        """A new namespace at the far end of a veth pair."""
        far = Network.create(self.host)
        self.run(f"ip link add {device} up type veth peer name eth0 netns {far.pid}")
        far.give_address("eth0", subnet, number)
        return far


def veth(host: Host) -> tuple[Network, Network]:
    """The client's network and the server's, which has number 2 of subnet 1."""
    node = Network.create(host)
    server = node.attach("server", 1, 2)
    node.give_address("server", 1, 1)
    return node, server


def bridge(host: Host) -> tuple[Network, Network]:
    node = Network.create(host)
    client, server = node.attach("client", 1, 3), node.attach("server", 1, 2)
    node.run("ip link add hub up type bridge")
    node.run("ip link set client master hub; ip link set server master hub")
    return client, server


def published_port(host: Host) -> tuple[Network, Network]:
    """Port 8080 of the client's router leads to the server's port 7000."""
    node, server = veth(host)
    client = node.attach("client", 2, 2)
    node.give_address("client", 2, 1)
    node.run(f"""sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
        nft 'table inet nat {{
            chain in {{ type nat hook prerouting priority -100
                tcp dport 8080 dnat ip to {address(1, 2, False)}:7000
                tcp dport 8080 dnat ip6 to [{address(1, 2, True)}]:7000; }}
            chain out {{ type nat hook postrouting priority 100; masquerade fully-random; }}
        }}'""")
    return client, server


class Site:
    """The rendezvous folder, and copies of the programs that any user can read."""

    def __init__(self, host: Host) -> None:
        self.host = host
        for file in host.library, tool(host), PROGRAMS / "container.py", PROGRAMS / "stranger.py":
            shutil.copy(file, host.folder)
        self.folder = host.folder / "rendezvous"
        self.folder.mkdir()
        self.folder.chmod(0o777)
        self.users = itertools.count(60001)

    def start(self, network: Network, command: Command, *, isolated=True, **settings) -> "End":
        """Runs under the library as a new user, in new user, IPC, mount and PID namespaces."""
        library = self.host.folder / self.host.library.name
        usual = {"LD_PRELOAD": library, "RSRS_RENDEZVOUS_DIR": self.folder}
        preload = self.host.preload(**usual | settings)
        env = [f"{name}={value}" for name, value in preload.env.items()]
        prefix = [*network.enter, *as_user(next(self.users)), *(ISOLATED if isolated else [])]
        return End(self.host.start([*prefix, "env", *env, *command]), preload)

    def serve(self, network: Network, work: str, at: str, key: str = "k", **settings) -> "End":
        end = self.start(
            network, [*PYTHON, "container.py", "serve", work, at, 7000, key], **settings
        )
        end.process.wait_for_output("listening")
        return end

    def ask(self, network: Network, work: str, at: str, port=7000, *more, **settings) -> "End":
        words = [work, at, port, *(more or ["k"])]
        return self.start(network, [*PYTHON, "container.py", "ask", *words], **settings)

    def stranger(self, mode: str) -> Process:
        process = self.host.start([*as_user(60999), *PYTHON, "stranger.py", mode, self.folder])
        process.wait_for_output("watching")
        return process

    def files(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())


@dataclass
class End:
    process: Process
    preload: Preload

    def finish(self) -> Log:
        self.process.finish()
        return self.preload.log()
