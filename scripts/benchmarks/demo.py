"""An unmodified redis on kernel TCP and under the library: both rates, and the path taken."""

import contextlib
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

from support.apps import redis
from support.ends import Ends
from support.project import LIBRARY

from .rig import Rig

PATH_NAMES = {"shm": "shared memory", "rdma": "RDMA"}


def compare(make_ends: Callable[[str], AbstractContextManager[Ends]], path: str, count: int) -> int:
    print(f"redis-benchmark -c 1 -t get -n {count}\n", flush=True)
    rates = []
    for label, preloaded in (("kernel TCP", "neither"), (f"LD_PRELOAD={LIBRARY.name}", "both")):
        with make_ends(preloaded) as ends:
            server = redis.serve(ends.server)
            if path == "rdma" and ends.server.preload:
                server.wait_for_rdma()
            rates.append(redis.get(ends.client, server, count, "-c", 1).rate)
            log = ends.client.log()
        print(f"  {label:<24}{rates[-1]:>10,.0f} requests/s", flush=True)
    print(f"\n{rates[1] / rates[0]:.1f} times the rate.", end=" ")
    print(f"Path: {PATH_NAMES[path]} carried {log.share(path):.1%} of the bytes.")
    if not log.bytes_on(path):
        print(f"The connection stayed on TCP. The library's log:\n{log.text}", file=sys.stderr)
    return int(not log.bytes_on(path))


def over_rdma(rig: Rig) -> int:
    if not os.environ.get("TEST_RDMA_ADDRESS"):
        print("Booting two guests. Their CPUs and RDMA devices are emulated, so these figures")
        print("show that it works, and say nothing about the speed of real hardware.\n", flush=True)
    server, client = (rig.stack.enter_context(each.host(LIBRARY)) for each in rig.rdma_machines)

    def make_ends(preloaded: str) -> AbstractContextManager[Ends]:
        return contextlib.nullcontext(Ends.on(server, client, preloaded, RSRS_CONNECT="rdma-first"))

    print("RSRS_CONNECT=rdma-first", end=" ")
    return compare(make_ends, "rdma", 3000)


def main() -> int:
    cpus = sorted(os.sched_getaffinity(0))[:2]
    with contextlib.ExitStack() as stack:
        rig = Rig(LIBRARY, (cpus[0], cpus[-1]), seconds=1, stack=stack)
        if sys.argv[1:] == ["--rdma"]:
            return over_rdma(rig)
        if len(cpus) < 2:
            print("Shared memory gains only when each end has a CPU, and there is just one here.")
        return compare(rig.ends, "shm", 100_000)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (AssertionError, OSError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
