"""One end of a connection: a host, with or without the library, on chosen CPUs or any."""

from dataclasses import dataclass

from .host import HANG_LIMIT, Command, Host, Preload, Process, wait_until
from .log import Log


@dataclass(frozen=True)
class End:
    host: Host
    preload: Preload | None = None
    cpus: str | None = None

    @property
    def env(self) -> dict[str, str]:
        return self.preload.env if self.preload else {}

    def start(self, command: Command) -> Process:
        pin = ["taskset", "-c", self.cpus] if self.cpus else []
        return self.host.start([*pin, *command], self.env)

    def run(self, command: Command, timeout: float = HANG_LIMIT) -> str:
        output = self.start(command).finish(timeout)
        assert "cannot be preloaded" not in output, output
        return output

    def serve(self, command: Command, port: int, *, rdma: bool = False) -> "Server":
        process = self.start(command)
        process.wait_for_port(port, rdma=rdma)
        if self.preload:
            # The loader only warns about a library that it cannot load.
            maps = self.host.read(f"/proc/{process.pid}/maps")
            assert self.host.library.name in maps, f"not preloaded: {process.describe()}"
        return Server(self, process, port)

    def log(self) -> Log:
        return self.preload.log() if self.preload else Log("")


@dataclass(frozen=True)
class Server:
    end: End
    process: Process
    port: int

    @property
    def address(self) -> str:
        return self.end.host.address

    def wait_for_rdma(self) -> None:
        """For a server that listens on both: its TCP listener may be up first."""
        self.process.wait_for_port(self.port, rdma=True)


@dataclass(frozen=True)
class Ends:
    server: End
    client: End

    @classmethod
    def on(cls, server: Host, client: Host, preloaded: str, **settings: object) -> "Ends":
        """`preloaded` names the ends that get the library: both, server, client or neither."""

        def end(host: Host, name: str) -> End:
            return End(host, host.preload(**settings) if preloaded in (name, "both") else None)

        return cls(end(server, "server"), end(client, "client"))

    def assert_carried(self, path: str, share: float = 0.0) -> None:
        """Each end that has the library moved bytes on `path`. The client must have exited."""
        if self.client.preload:
            self.client.log().assert_carried(path, share)
        if self.server.preload:
            # A server that goes on running closes its end a little later than the client.
            wait_until(lambda: self.server.log().bytes_on(path), f"the server's bytes on {path}")
            self.server.log().assert_carried(path, share)

    def assert_only_tcp(self) -> None:
        self.server.log().assert_only_tcp()
        self.client.log().assert_only_tcp()

    def assert_local_path(self, share: float = 0.0) -> None:
        """On one host: shared memory when both ends have the library, and else TCP alone."""
        if self.server.preload and self.client.preload:
            self.assert_carried("shm", share)
        else:
            self.assert_only_tcp()
