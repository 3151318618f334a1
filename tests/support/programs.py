"""The small programs of tests/programs."""

import sys

from .ends import End, Ends, Server
from .host import HANG_LIMIT, Command
from .project import ROOT

PROGRAMS = ROOT / "tests" / "programs"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]

# Each takes `server|client ADDRESS PORT`. A client prints "verified" once all its echoes matched.
ASYNCIO_ECHO: Command = [sys.executable, PROGRAMS / "echo.py"]
NODE_ECHO: Command = ["node", PROGRAMS / "echo.js"]
JAVA_ECHO: Command = ["java", "-XX:TieredStopAtLevel=1", PROGRAMS / "Echo.java"]


def serve_echo(end: End, program: Command) -> Server:
    port = end.host.free_port()
    return end.serve([*program, "server", end.host.address, port], port)


def check_echo(
    ends: Ends, server_program: Command, client_program: Command, timeout: float = HANG_LIMIT
) -> None:
    server = serve_echo(ends.server, server_program)
    output = ends.client.run([*client_program, "client", server.address, server.port], timeout)
    assert "verified" in output, output
    assert server.process.running, server.process.describe()
