"""One run of each workload with thousands of connections, or with a neighbour."""

from dataclasses import replace

from support.apps.result import number
from support.ends import End, Server

from .generators import own_load
from .model import Sample
from .rig import Rig, printed, seen_share, tool
from .services import Service

MANY = 10_000


def _serve(end: End, program: str) -> Server:
    port = end.host.free_port()
    return end.serve([tool(program), "server", port], port)


def _warm_up(preloaded: str) -> int:
    """Requests on each connection, of two calls each. The kernel has nothing to promote."""
    return 5 if preloaded == "neither" else 100


def _lanes(end: End) -> int | None:
    """How many connections were ever promoted."""
    promoted = {(it.source, it.destination) for it in end.log().events if it.path == "shm"}
    return len(promoted) if end.preload else None


def thread_for_each(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded, pinned=False) as ends:
        server = _serve(ends.server, "threads")
        load = [server.port, server.process.pid, rig.seconds, 1000, _warm_up(preloaded)]
        sample = printed(ends.client.run([tool("threads"), "client", *load]))
        return replace(sample, fast_share=seen_share(ends.client), lanes=_lanes(ends.client))


def all_active(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded, pinned=False) as ends:
        server, warm_up = _serve(ends.server, "echo"), _warm_up(preloaded)
        service = Service([server.process], server.port)
        sample = own_load(
            rig, ends.client, service, protocol="echo", connections=MANY, warm_up=warm_up
        )
        return replace(sample, fast_share=seen_share(ends.client), lanes=_lanes(ends.client))


def fork(rig: Rig, preloaded: str, *, lanes: bool) -> Sample:
    """Early promotion only shortens the set-up. The process that forks writes no log."""
    settings = {"RSRS_PROMOTE_AFTER": 0} if lanes else {}
    with rig.ends(preloaded, None, pinned=False, **settings) as ends:
        server = _serve(ends.server, "echo")
        warm_up = 0 if not lanes else 1 if preloaded == "neither" else 8
        load = [tool("forks"), server.port, MANY, (5 if lanes else 25) * rig.seconds, warm_up]
        sample = printed(ends.client.host.run(load, ends.client.env | {"RSRS_LOG": "off"}))
        return replace(sample, p99_us=None, p999_us=None, lanes=_lanes(ends.server))


def job_beside_a_pair(rig: Rig, preloaded: str) -> Sample:
    """All three share two CPUs. The rate is that of the job, which has no library."""
    cpus = ",".join(map(str, rig.cpus))
    with rig.ends(preloaded, cpus) as ends:
        server, job = _serve(ends.server, "echo"), tool("job")
        load = [server.port, server.process.pid, rig.seconds, 1, 0, 0]
        client = ends.client.start([tool("echo"), "client", *load])
        client.wait_for_output("measuring")
        output = End(ends.client.host, cpus=cpus).run([job, rig.seconds - 0.05])
        pair = printed(client.finish())
        rate, share = number(r"rate (\S+)", output), seen_share(ends.client)
        return replace(pair, rate=rate, pair_rate=pair.rate, fast_share=share)
