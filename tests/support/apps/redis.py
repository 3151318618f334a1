"""redis-server and redis-benchmark."""

import csv
import re

from ..ends import End, Server
from .result import Result, number


def serve(end: End, *options: object) -> Server:
    port = end.host.free_port()
    command = ["redis-server", "--bind", end.host.address, "--port", port, "--protected-mode", "no"]
    server = end.serve([*command, "--save", "", *options], port)
    server.process.wait_for_output("Ready to accept connections")
    return server


def cli(end: End, server: Server, *words: object) -> str:
    return end.run(["redis-cli", "-h", server.address, "-p", server.port, *words]).strip()


def benchmark_command(server: Server, *options: object) -> list[object]:
    return ["redis-benchmark", "-h", server.address, "-p", server.port, "--csv", *options]


def hits(server: Server) -> int:
    stats = cli(End(server.end.host), server, "info", "stats")
    return int(number(r"keyspace_hits:(\d+)", stats))


def get(end: End, server: Server, requests: int, *options: object) -> Result:
    """Measures GET of a key that exists, and checks that the server found it every time."""
    cli(End(server.end.host), server, "set", "key:__rand_int__", "value")
    before = hits(server)
    output = end.run(benchmark_command(server, "-t", "get", "-n", requests, *options))
    served = hits(server) - before
    assert served >= requests, f"the server answered {served} of {requests} requests"
    row = next(csv.DictReader(re.findall(r'^".*', output, re.MULTILINE)))
    median, p99 = (float(row[f"{name}_latency_ms"]) * 1000 for name in ("p50", "p99"))
    return Result(requests, float(row["rps"]), median, p99)
