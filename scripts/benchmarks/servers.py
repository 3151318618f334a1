"""One run of each workload with a real server. Nothing is pinned unless a row asks for it.

The path is reported and not asserted where a busy host may keep the bytes in the kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from support.apps import iperf3, nginx
from support.ends import End

from . import confinement, generators, services
from .generators import own_load
from .model import Sample
from .rig import Rig, fast_share, metered, seen_share
from .services import Service


@dataclass(frozen=True)
class Deployment:
    serve: Callable[[Rig, End, bool], Service]
    # As fast as the server answers.
    flat_out: Callable[[Rig, End, Service], Sample]
    # The same three arguments, and `rate`.
    paced: Callable[..., Sample]


_paced_redis = partial(own_load, protocol="redis", connections=50)
REDIS = Deployment(services.redis, generators.redis_benchmark, _paced_redis)
HAPROXY = Deployment(services.haproxy, generators.redis_benchmark, _paced_redis)
NGINX = Deployment(
    services.nginx_proxy, generators.wrk, partial(own_load, protocol="http", connections=64)
)
MEMCACHED = Deployment(
    services.memcached,
    generators.memcaslap,
    partial(own_load, protocol="memcached", connections=32),
)
POSTGRES = Deployment(services.postgresql, generators.pgbench, generators.pgbench)


def _kernel_rates(rig: Rig, deployment: Deployment) -> list[float]:
    return rig.once(("kernel rates", deployment), list[float])


def loaded(rig: Rig, preloaded: str, deployment: Deployment, *, unix: bool = False) -> Sample:
    with rig.ends(preloaded, pinned=False) as ends:
        sample = deployment.flat_out(rig, ends.client, deployment.serve(rig, ends.server, unix))
        if preloaded == "neither" and not unix and sample.rate:
            _kernel_rates(rig, deployment).append(sample.rate)
        return replace(sample, fast_share=seen_share(ends.client))


def at_half_rate(rig: Rig, preloaded: str, deployment: Deployment, *, unix: bool = False) -> Sample:
    """Half the median rate of this run's `loaded` on kernel TCP, which runs once if it has not."""
    if not _kernel_rates(rig, deployment):
        loaded(rig, "neither", deployment)
    rate = int(median(_kernel_rates(rig, deployment)) / 2)
    with rig.ends(preloaded, pinned=False) as ends:
        service = deployment.serve(rig, ends.server, unix)
        sample = deployment.paced(rig, ends.client, service, rate=rate)
        return replace(sample, fast_share=seen_share(ends.client))


def iperf3_streams(rig: Rig, preloaded: str, streams: int, *, pinned: bool) -> Sample:
    with rig.ends(preloaded, pinned=pinned) as ends:
        server = iperf3.serve(ends.server)
        run = partial(iperf3.run, ends.client, server, "-t", rig.seconds, "-P", streams)
        sample = metered(ends.client.host, [server.process], run)
        return replace(sample, fast_share=fast_share(ends) if pinned else seen_share(ends.client))


def redis_get(
    rig: Rig, preloaded: str, clients: int, *, pinned: bool = True, unix: bool = False
) -> Sample:
    with rig.ends(preloaded, pinned=pinned) as ends:
        service = services.redis(rig, ends.server, unix)
        sample = generators.redis_benchmark(rig, ends.client, service, clients)
        return replace(sample, fast_share=fast_share(ends))


def redis_in_half_a_core(rig: Rig, preloaded: str, *, unix: bool = False) -> Sample:
    """Only the server is in the cgroup."""
    with confinement.cpu_quota(0.5) as join, rig.ends(preloaded, pinned=False) as ends:
        service = services.redis(rig, confinement.confined(ends.server, join), unix)
        sample = generators.redis_benchmark(rig, ends.client, service)
        return replace(sample, fast_share=seen_share(ends.client))


def redis_between_namespaces(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded, pinned=False) as ends:
        prefixes = confinement.two_namespaces(ends.server.host)
        server, client = map(confinement.confined, (ends.server, ends.client), prefixes)
        service = services.redis(rig, server, False, confinement.SERVER_ADDRESS)
        sample = generators.redis_benchmark(rig, client, service)
        return replace(sample, fast_share=seen_share(client))


def _with_many_connections(
    rig: Rig, preloaded: str, load: Callable[[End, Service, float], Sample]
) -> Sample:
    """A line of log for each connection would be measured too, so a brief run shows the path."""

    def run(seconds: float, **settings: object) -> Sample:
        with rig.ends(preloaded, None, pinned=False, **settings) as ends:
            sample = load(ends.client, services.redis(rig, ends.server, False), seconds)
            return replace(sample, fast_share=seen_share(ends.client))

    share = run(0.1).fast_share if preloaded != "neither" else None
    return replace(run(rig.seconds, RSRS_LOG="off"), fast_share=share)


def redis_reconnecting(rig: Rig, preloaded: str) -> Sample:
    def load(end: End, service: Service, seconds: float) -> Sample:
        # Few enough that the ports in TIME_WAIT do not use up the ephemeral range.
        requests = min(int(5000 * seconds), 10_000)
        run = partial(generators.redis_requests, end, service, requests, "-c", 1, "-k", 0)
        return metered(end.host, service.processes, run)

    return _with_many_connections(rig, preloaded, load)


def redis_short_connections(rig: Rig, preloaded: str, clients: int) -> Sample:
    def load(end: End, service: Service, seconds: float) -> Sample:
        run = partial(own_load, protocol="redis", connections=clients, warm_up=0, lifetime=100)
        return run(rig, end, service, seconds=seconds)

    return _with_many_connections(rig, preloaded, load)


def nginx_small_reply(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        server = nginx.serve(ends.server, workers=1)
        assert ends.client.run(nginx.curl_command(nginx.url(server, "small"))) == nginx.SMALL_REPLY
        service = Service([server.process], server.port)
        sample = generators.wrk(rig, ends.client, service, connections=16, threads=1)
        return replace(sample, fast_share=fast_share(ends))


def pgbench_select(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        service = services.postgresql(rig, ends.server, False)
        sample = generators.pgbench(rig, ends.client, service, options=("-c", 1))
        return replace(sample, fast_share=fast_share(ends))
