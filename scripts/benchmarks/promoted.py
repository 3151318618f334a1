"""Unmodified programs between two machines, whose connections move to RDMA.

Emulated RDMA is slower than emulated TCP, so these rows serve to compare builds of the library.
"""

from collections.abc import Callable
from pathlib import Path

from support.apps import iperf3, nginx, postgres, redis
from support.apps.result import number
from support.ends import Ends

from .model import Sample
from .rig import PATH_IS_CHECKED, Rig

# Starts a server, loads it for about that many seconds, and returns the rate.
Application = Callable[[Rig, Ends, int], float]

# A promotion takes an emulated guest about a second, which must be a small part of the run.
STRETCH = 8
CONNECTIONS = 2
# redis-benchmark takes a count and no duration.
REDIS_REQUESTS_A_SECOND = 200


def between_machines(rig: Rig, preloaded: str, application: Application) -> Sample:
    first, second = rig.rdma_machines
    with first.host(rig.library) as server, second.host(rig.library) as client:
        # On one machine, shared memory would come first.
        settings = {"RSRS_TRANSPORTS": "rdma"} | rig.settings
        ends = Ends.on(server, client, preloaded, **settings)
        rate = application(rig, ends, STRETCH * rig.seconds)
        if not (ends.client.preload and PATH_IS_CHECKED):
            return Sample(rate)
        ends.client.log().assert_carried("rdma")
        return Sample(rate, fast_share=ends.client.log().share("rdma"))


def iperf3_stream(rig: Rig, ends: Ends, seconds: int) -> float:
    return iperf3.run(ends.client, iperf3.serve(ends.server), "-t", seconds, "--omit", 1).rate


def redis_get(rig: Rig, ends: Ends, seconds: int) -> float:
    requests = REDIS_REQUESTS_A_SECOND * seconds
    return redis.get(ends.client, redis.serve(ends.server), requests, "-c", CONNECTIONS).rate


def memcached(rig: Rig, ends: Ends, seconds: int) -> float:
    host, port = ends.server.host, ends.server.host.free_port()
    ends.server.serve(["memcached", "-l", host.address, "-p", port, "-t", 4, "-u", "root"], port)
    load = ["-T", CONNECTIONS, "-c", CONNECTIONS, "-w", "1k", "-X", 100, "-t", f"{seconds}s"]
    output = ends.client.run(["memcaslap", "-s", f"{host.address}:{port}", *load])
    return number(r"Ops: (\d+)", output) / number(r"Run time: ([\d.]+)", output)


def nginx_small_reply(rig: Rig, ends: Ends, seconds: int) -> float:
    load = nginx.wrk_command(nginx.serve(ends.server, workers=2), "small", CONNECTIONS, seconds)
    return nginx.wrk_result(ends.client.run(load)).rate


def pgbench_select(rig: Rig, ends: Ends, seconds: int) -> float:
    def create() -> Path:
        host = rig.stack.enter_context(rig.rdma_machines[0].host(rig.library))
        return postgres.create_with_tables(host)

    server = postgres.start(ends.server, rig.once("cluster beside RDMA", create))
    load = ["--select-only", "-c", CONNECTIONS, "-T", seconds]
    rate = postgres.pgbench(ends.client, server, *load).rate
    # The next server would spend its start on a recovery.
    server.process.stop()
    return rate
