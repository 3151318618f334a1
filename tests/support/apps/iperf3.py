"""iperf3. An operation is a gigabit."""

import json

from ..ends import End, Server
from ..host import HANG_LIMIT
from .result import Result


def serve(end: End) -> Server:
    """A server that exits after one client."""
    port = end.host.free_port()
    return end.serve(["iperf3", "-s", "--one-off", "-B", end.host.address, "-p", port], port)


def run(end: End, server: Server, *options: object) -> Result:
    command = ["iperf3", "-c", server.address, "-p", server.port, "--json", *options]
    output = end.run(command, 10 * HANG_LIMIT)
    report = json.JSONDecoder().raw_decode(output, output.index("{"))[0]
    assert "error" not in report, report["error"]
    server.process.finish()
    received = report["end"]["sum_received"]
    assert received["bytes"] > 0, output
    return Result(received["bytes"] * 8 / 1e9, received["bits_per_second"] / 1e9)
