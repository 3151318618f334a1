"""Today's software under a load whose results are checked, for the tests and the manual."""

import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .apps import nginx, postgres, redis
from .apps.result import number
from .ends import End, Ends, Server
from .host import HANG_LIMIT, Command
from .log import PATHS
from .programs import PROGRAMS, serve_echo
from .project import TARGET

# What `require_software` of scripts/lib/setup.sh installs.
INSTALLED = TARGET / "software"
PYTHON = INSTALLED / "python" / "bin" / "python"
POSTGRESQL = INSTALLED / "postgresql18"
SOURCES = PROGRAMS / "software"
BLOCKING: Command = [PYTHON, SOURCES / "blocking.py"]
LONG = 10 * HANG_LIMIT


@dataclass(frozen=True)
class Run:
    rate: float
    # The servers' ports, one for each hop.
    ports: list[int]


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    # Prints the version first among its numbers with a dot.
    version: Command
    # Takes the ends, and the round trips for each connection. Some also take `connections`.
    run: Callable[..., Run]
    # So many round trips take about a second on TCP.
    rounds: int


def share(ends: Ends, port: int, path: str) -> float:
    """Of the bytes of the closed connections to this port, as their clients have counted them."""
    largest: dict[str, list[int]] = {}
    for event in ends.client.log().closed + ends.server.log().closed:
        if event.destination.endswith(f":{port}"):
            # A forked child reports the counts that it has inherited.
            counts = [event.bytes_on(name) for name in PATHS]
            largest[event.source] = max(largest.get(event.source, []), counts, key=sum)
    total = sum(map(sum, largest.values()))
    return sum(counts[PATHS.index(path)] for counts in largest.values()) / total if total else 0.0


def _converse(ends: Ends, server: Server, client: Command, *load: int) -> Run:
    output = ends.client.run([*client, server.address, server.port, *load], LONG)
    assert server.process.running, server.process.describe()
    return Run(number(r"verified ([\d.]+) a second", output), [server.port])


def _node(program: Path, role: str, ends: Ends, rounds: int, connections: int = 4) -> Run:
    host, command = ends.server.host, [program, SOURCES / "http.js"]
    port = host.free_port()
    server = ends.server.serve([*command, role, host.address, port], port)
    return _converse(ends, server, [*command, "client"], rounds, connections)


def _python(file: str, role: str, ends: Ends, rounds: int) -> Run:
    command = [PYTHON, SOURCES / file]
    return _converse(ends, serve_echo(ends.server, command), [*command, role], rounds)


def _with_subprocess(program: Command, ends: Ends, rounds: int) -> Run:
    server = serve_echo(ends.server, program)
    run = _converse(ends, server, [*BLOCKING, "subprocess"], rounds)
    assert "status 0" in server.process.output, server.process.describe()
    return run


def _mariadb(ends: Ends, rounds: int, connections: int = 4) -> Run:
    host, threads = ends.server.host, connections
    port, data = host.free_port(), host.folder / "mariadb"
    host.run(["mkdir", data])
    options = [
        "--no-defaults",
        f"--datadir={data}",
        f"--user={host.run(['id', '-un']).strip()}",
        "--skip-grant-tables",
        "--skip-name-resolve",
        "--innodb-log-file-size=4M",
        "--innodb-buffer-pool-size=16M",
        f"--bind-address={host.address}",
        f"--port={port}",
        f"--socket={data}/socket",
    ]
    server = ends.server.serve(["/usr/sbin/mariadbd", *options], port)
    server.process.wait_for_output("ready for connections")
    assert re.search("Using (lib|io_)uring", server.process.output), server.process.describe()
    target = [
        f"--mysql-host={host.address}",
        f"--mysql-port={port}",
        "--mysql-db=information_schema",
    ]
    load = [f"--threads={threads}", f"--events={threads * rounds}", "--time=0"]
    output = ends.client.run(["sysbench", SOURCES / "sum.lua", *target, *load, "run"], LONG)
    assert number(r"queries: +(\d+)", output) == threads * rounds, output
    return Run(number(r"queries: +\d+ +\(([\d.]+)", output), [port])


def _postgresql(ends: Ends, rounds: int) -> Run:
    host, clients = ends.server.host, 4
    # The server does not run as root, and the checkout may be closed to other users.
    host.run(["cp", "-a", f"{POSTGRESQL}/.", "postgresql"])
    programs = host.folder / "postgresql" / "bin"
    # With few buffers, the queries really read through the ring.
    settings = ["io_method=io_uring", "shared_buffers=2MB", "max_connections=20"]
    server = postgres.start(ends.server, postgres.create(host, programs), "", programs, settings)
    postgres.initialize(server)
    assert postgres.query(End(host), server, "show io_method") == "io_uring"
    options = ["-c", clients, "-j", 2, "-t", rounds, "-S", "-M", "prepared"]
    result = postgres.pgbench(ends.client, server, *options)
    assert result.operations == clients * rounds
    total = "select sum(aid) from pgbench_accounts"
    assert postgres.query(ends.client, server, total) == str(sum(range(100_001)))
    assert server.process.stop(signal.SIGINT) == 0
    return Run(result.rate, [server.port])


def _redis_saving(ends: Ends, rounds: int) -> Run:
    host, clients = ends.server.host, 8
    # The pause after each key keeps the saving child alive until the load has ended.
    server = redis.serve(ends.server, "--rdb-key-save-delay", 10**6)
    control = End(host)
    redis.cli(control, server, "eval", "for key = 1, 9999 do redis.call('set', key, 0) end", 0)
    command = redis.benchmark_command(server, "-c", clients, "-n", clients * rounds, "incr", "n")
    # The pause makes sure that the child gets every connection, and that all requests come later.
    redis.cli(control, server, "client", "pause", int(1000 * LONG), "write")
    load, blocked = ends.client.start(command), f"blocked_clients:{clients}"
    load.wait_until(lambda: blocked in redis.cli(control, server, "info", "clients"), "the load")
    assert redis.cli(control, server, "bgsave") == "Background saving started"
    start = time.monotonic()
    redis.cli(control, server, "client", "unpause")
    load.finish(LONG)
    rate = clients * rounds / (time.monotonic() - start)
    assert redis.cli(control, server, "get", "n") == str(clients * rounds)
    assert "rdb_bgsave_in_progress:1" in redis.cli(control, server, "info", "persistence")
    return Run(rate, [server.port])


def _web_stack(ends: Ends, rounds: int) -> Run:
    end, host, connections = ends.server, ends.server.host, 4
    cache, database, port = (
        redis.serve(end),
        postgres.start(end, postgres.create(host)),
        host.free_port(),
    )
    application = f"web:application({host.address!r}, {cache.port}, {database.port})"
    options = ["--workers=2", "--worker-class=gthread", "--keep-alive=600", "--no-control-socket"]
    gunicorn = [PYTHON, "-B", "-m", "gunicorn", f"--pythonpath={SOURCES}", *options]
    workers = end.serve([*gunicorn, f"--bind={host.address}:{port}", application], port)
    proxy = nginx.serve(end, workers=1, upstream=workers)
    fetch = nginx.curl_command(nginx.url(proxy, f"application?[1-{rounds}]"))
    end.run(nginx.curl_command(nginx.url(proxy, "application")))
    start = time.monotonic()
    for client in [ends.client.start(fetch) for _ in range(connections)]:
        assert client.finish(LONG) == "verified" * rounds
    rate = connections * rounds / (time.monotonic() - start)
    # The log has a connection's counts once it has closed.
    assert proxy.process.stop(signal.SIGQUIT) == 0
    assert workers.process.stop() == 0
    return Run(rate, [proxy.port, workers.port, cache.port, database.port])


def _version_of(package: str) -> Command:
    return [PYTHON, "-c", f"import importlib.metadata as it; print(it.version({package!r}))"]


def _node_workloads(release: int) -> list[Workload]:
    node = INSTALLED / f"node{release}" / "bin" / "node"
    return [
        Workload(f"node{release}{suffix}", title, [node, "-v"], partial(_node, node, role), 3000)
        for suffix, role, title in [
            ("", "server", "Node.js, HTTP"),
            ("-cluster", "cluster", "Node.js, HTTP with `cluster`"),
        ]
    ]


WORKLOADS = {
    workload.name: workload
    for workload in [
        *(workload for release in (20, 22, 26) for workload in _node_workloads(release)),
        Workload(
            "uvloop",
            "uvloop, echo",
            _version_of("uvloop"),
            partial(_python, "uvloop_echo.py", "client"),
            15000,
        ),
        *(
            Workload(
                f"grpc-{role}",
                f"gRPC in Python, {role}",
                _version_of("grpcio"),
                partial(_python, "rpc.py", role),
                4000,
            )
            for role in ("unary", "streaming")
        ),
        Workload("mariadb", "MariaDB, sysbench", ["/usr/sbin/mariadbd", "-V"], _mariadb, 15000),
        Workload(
            "postgresql",
            "PostgreSQL with `io_method=io_uring`, pgbench",
            [POSTGRESQL / "bin" / "postgres", "-V"],
            _postgresql,
            8000,
        ),
        Workload(
            "java",
            "Java, a server that runs `ProcessBuilder`",
            ["java", "--version"],
            partial(_with_subprocess, ["java", SOURCES / "Subprocess.java"]),
            40000,
        ),
        Workload(
            "php",
            "PHP, a server that calls `exec`",
            ["php", "-v"],
            partial(_with_subprocess, ["php", SOURCES / "subprocess.php"]),
            40000,
        ),
        *(
            Workload(
                role,
                f"Python, a client beside a {state} `multiprocessing.Pool`",
                [PYTHON, "-V"],
                partial(_python, "blocking.py", role),
                40000,
            )
            for role, state in [("pool", "living"), ("killed-pool", "killed")]
        ),
        Workload(
            "redis", "redis during a background save", ["redis-server", "-v"], _redis_saving, 15000
        ),
        Workload(
            "web",
            "nginx before gunicorn, with redis and PostgreSQL",
            _version_of("gunicorn"),
            _web_stack,
            1500,
        ),
    ]
}
