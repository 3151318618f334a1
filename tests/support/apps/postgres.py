"""PostgreSQL and pgbench."""

from collections.abc import Sequence
from pathlib import Path
from statistics import quantiles

from ..ends import End, Server
from ..host import HANG_LIMIT, Host
from .result import Result, number

NOBODY = 65534


def program(name: str, folder: Path | None = None) -> Path:
    """Debian keeps the server off the PATH, and wraps the clients in Perl."""
    if folder:
        return folder / name
    found = Path("/usr/lib/postgresql").glob(f"*/bin/{name}")
    return max(found, key=lambda path: float(path.parts[-3]), default=Path(name))


def _drop_root(host: Host, data: Path, programs: Path | None) -> list[object]:
    """The prefix of a command that must not run as root."""
    if host.run(["id", "-u"]).strip() != "0":
        return []
    host.run(["install", "-d", "-m", "700", "-o", NOBODY, data])
    # Even a copy of conda-forge's build reads files where it was installed, in the checkout.
    rights = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"] if programs else []
    return ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *rights]


def create(host: Host, programs: Path | None = None) -> Path:
    """The folder of a new, empty cluster."""
    data = host.folder / f"postgres-{host.free_port()}"
    prefix = _drop_root(host, data, programs)
    initdb = program("initdb", programs)
    host.run([*prefix, initdb, "--no-sync", "--no-locale", "-Atrust", "-Utest", data])
    host.run(["sh", "-c", 'echo host all all samenet trust >>"$0"', data / "pg_hba.conf"])
    return data


def start(
    end: End,
    data: Path,
    socket_folder: str = "",
    programs: Path | None = None,
    settings: Sequence[str] = (),
) -> Server:
    host, port = end.host, end.host.free_port()
    prefix = _drop_root(host, data, programs)
    if prefix and end.preload:
        # The checkout may be closed to other users.
        host.run(["install", "-m", "755", host.library, host.folder])
        prefix = ["env", f"LD_PRELOAD={host.folder / host.library.name}", *prefix]
    options = ["-D", data, "-h", host.address, "-p", port, "-k", socket_folder, "-F"]
    options += [f"--{setting}" for setting in settings]
    server = end.serve([*prefix, program("postgres", programs), *options], port)
    server.process.wait_for_output("ready to accept connections")
    return server


def initialize(server: Server) -> None:
    """Makes pgbench's tables."""
    End(server.end.host).run(
        [program("pgbench"), *_target(server), "--initialize", "-I", "dtGvp", "postgres"]
    )


def create_with_tables(host: Host) -> Path:
    """The folder of a new cluster that holds pgbench's tables, for several servers in turn."""
    data = create(host)
    server = start(End(host), data)
    initialize(server)
    server.process.stop()
    return data


def serve(end: End) -> Server:
    """A new cluster that holds pgbench's tables."""
    server = start(end, create(end.host))
    initialize(server)
    return server


def _target(server: Server) -> list[object]:
    return ["-h", server.address, "-p", server.port, "-U", "test"]


def query(end: End, server: Server, sql: str) -> str:
    return end.run([program("psql"), *_target(server), "-XAtc", sql, "postgres"]).strip()


def pgbench(end: End, server: Server, *options: object) -> Result:
    command = [program("pgbench"), *_target(server), "--no-vacuum", "--log", *options, "postgres"]
    process = end.start(command)
    output = process.finish(10 * HANG_LIMIT)
    assert number(r"failed transactions: (\d+)", output) == 0, output
    # The transactions of its first thread, with the microseconds that each took.
    lines = end.host.read(f"pgbench_log.{process.pid}").splitlines()
    percentiles = quantiles((int(line.split()[2]) for line in lines), n=100)
    return Result(
        number(r"actually processed: (\d+)", output),
        number(r"tps = ([\d.]+)", output),
        percentiles[49],
        percentiles[98],
    )
