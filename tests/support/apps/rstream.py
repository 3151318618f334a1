"""rdma-core's rstream, which calls the rsocket API."""

from dataclasses import dataclass

from ..ends import Ends
from ..host import HANG_LIMIT
from .result import Result, number


@dataclass(frozen=True)
class Transfer:
    """In each iteration, `count` messages of `size` bytes go one way and then the other."""

    size: int
    count: int
    iterations: int
    buffer: int | None = None

    @property
    def messages(self) -> int:
        return 2 * self.count * self.iterations

    @property
    def options(self) -> list[object]:
        buffer = ["-B", self.buffer] if self.buffer else []
        return ["-S", self.size, "-C", self.count, "-I", self.iterations, *buffer]


def run(
    ends: Ends,
    transfer: Transfer,
    *,
    mode: str = "blocking",
    address: str | None = None,
    rdma: bool = True,
    verify: bool = True,
    timeout: float = HANG_LIMIT,
) -> Result:
    """`mode` is blocking, async (it polls) or nonblocking (it retries)."""
    address = address or ends.server.host.address
    port = ends.server.host.free_port()
    options = ["-p", port, *transfer.options, *(["-T", "verify"] if verify else [])]
    # rdma-core reports POLLHUP while data is unread, which its own polling client takes for an
    # error when the server finishes first.
    client_mode = "blocking" if mode == "async" and not ends.client.preload else mode
    server = ends.server.serve(["rstream", "-b", address, "-T", mode, *options], port, rdma=rdma)
    output = ends.client.run(
        ["rstream", "-s", address, "-T", client_mode, *options], timeout=timeout
    )
    # rstream can exit with 0 after a failed transfer, but prints its figures only after a good one.
    number(r"(?m)^custom .* ([\d.]+)$", server.process.finish())
    each_us = number(r"(?m)^custom .* ([\d.]+)$", output)
    return Result(transfer.messages, 1e6 / each_us, each_us)
