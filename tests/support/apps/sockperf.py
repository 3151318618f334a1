"""sockperf, with messages of 64 bytes. Its latency is half a round trip."""

import signal

from ..ends import End, Server
from .result import Result, number

# sockperf sizes its table of timestamps by this rate, and aborts when a run outgrows it.
HIGHEST_RATE = 8_000_000


def serve(end: End) -> Server:
    port = end.host.free_port()
    return end.serve(["sockperf", "server", "--tcp", "-i", end.host.address, "-p", port], port)


def _run(end: End, server: Server, mode: str, seconds: int, *options: object) -> str:
    target = ["--tcp", "-i", server.address, "-p", server.port]
    output = end.run(["sockperf", mode, *target, "-m", 64, "-t", seconds, *options])
    # It exits with 0 after most errors.
    assert "ERROR" not in output, output
    return output


def ping_pong(
    end: End, server: Server, seconds: int, *options: object, rate: int = HIGHEST_RATE
) -> Result:
    output = _run(end, server, "ping-pong", seconds, f"--mps={rate}", *options)
    for fault in ("dropped", "duplicated", "out-of-order"):
        assert number(rf"# {fault} messages = (\d+)", output) == 0, output
    replies = number(r"Total Run.*ReceivedMessages=(\d+)", output)
    return Result(
        replies,
        replies / number(r"Total Run\] RunTime=([\d.]+)", output),
        number(r"percentile 50.000 = *([\d.]+)", output),
        number(r"percentile 99.000 = *([\d.]+)", output),
        number(r"percentile 99.900 = *([\d.]+)", output),
    )


def throughput(end: End, server: Server, seconds: int) -> Result:
    """Stops the server, to compare its count with the client's."""
    output = _run(end, server, "throughput", seconds)
    sent = number(r"Total of (\d+) messages sent", output)
    server.process.stop(signal.SIGINT)
    # What was still in flight when the server stopped is not counted.
    received = number(r"Total (\d+) messages received", server.process.output)
    assert received >= 0.9 * sent, f"{received} of {sent} messages arrived"
    return Result(sent, number(r"Message Rate is (\d+)", output))
