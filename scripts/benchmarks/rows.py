"""The table: each workload with its baseline and its targets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from support.apps.rstream import Transfer

from . import crowds, memory, promoted, servers, workloads
from .model import Rule, Sample, Target
from .rig import Rig

Variant = Callable[[Rig], Sample]
UNIX = "Unix socket"


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    # The baseline, then the variant that is judged, then any that are only reported.
    variants: dict[str, Variant]
    targets: list[Target]
    unit: str = "requests"

    @property
    def needs_rdma(self) -> bool:
        return self.name.startswith(("rstream-", "promoted-"))


def versus(
    workload: Callable[..., Sample],
    baseline: str = "kernel TCP",
    ours: str = "both",
    **options: object,
) -> dict[str, Variant]:
    return {
        baseline: partial(workload, preloaded="neither", **options),
        "rsrs": partial(workload, preloaded=ours, **options),
    }


def rate(times: float) -> Target:
    return Target("rate", Rule.HIGHER, times)


def on_unix(
    workload: Callable[..., Sample], name: str = UNIX, **options: object
) -> dict[str, Variant]:
    return {name: partial(workload, preloaded="neither", unix=True, **options)}


def server_rows(
    name: str,
    title: str,
    deployment: servers.Deployment,
    targets: list[Target],
    unix: str = UNIX,
    unit: str = "requests",
) -> tuple[Row, Row]:
    """The server at its top rate, and at half the kernel's."""
    top, half = (
        versus(workload, deployment=deployment) | on_unix(workload, unix, deployment=deployment)
        for workload in (servers.loaded, servers.at_half_rate)
    )
    if deployment is servers.MEMCACHED:
        del top[unix]  # memcaslap has no Unix sockets.
    tail = [Target("p999_us", Rule.AT_MOST, 1)]
    return (
        Row(f"loaded-{name}", title, top, targets, unit),
        Row(f"tail-{name}", f"{title}, at half the kernel's top rate", half, tail, unit),
    )


def redis_row(clients: int) -> Row:
    return Row(
        f"redis-get-{clients}",
        f"redis GET, {clients} client{'s' * (clients > 1)}, pinned",
        versus(servers.redis_get, clients=clients) | on_unix(servers.redis_get, clients=clients),
        [rate(15)],
    )


def paced_row(requests: int, most_cpu: float) -> Row:
    return Row(
        f"paced-{requests}",
        f"{requests:,} requests a second",
        versus(workloads.echo, rate=requests, pinned=False),
        [Target("cpu_us", Rule.AT_MOST, most_cpu), Target("latency_us", Rule.AT_MOST, 1.05)],
    )


def fork_row(name: str, what: str, most: float) -> Row:
    variants = versus(crowds.fork, lanes=name == "lanes")
    target = Target("latency_us", Rule.AT_MOST, most)
    return Row(f"fork-{name}", f"fork with 10,000 {what}", variants, [target], "forks")


def memory_row(name: str, title: str, workload: Callable[..., Sample], most: int) -> Row:
    target = Target("bytes", Rule.AT_MOST_MORE, most)
    return Row(f"memory-{name}", f"memory of {title}", versus(workload, "no library"), [target])


def rstream_row(name: str, title: str, transfer: Transfer, target: Target) -> Row:
    variants = versus(workloads.rstream_over_rdma, "rdma-core", transfer=transfer)
    return Row(f"rstream-{name}", f"rstream, {title}", variants, [target], "messages")


def promoted_row(
    name: str, title: str, application: promoted.Application, unit: str = "requests"
) -> Row:
    variants = versus(promoted.between_machines, application=application)
    return Row(f"promoted-{name}", f"{title}, promoted to RDMA", variants, [], unit)


SERVERS = [
    server_rows("haproxy", "haproxy before redis, 50 clients", servers.HAPROXY, [rate(3)]),
    server_rows(
        "nginx",
        "nginx proxy before nginx, 64 connections",
        servers.NGINX,
        [rate(2)],
        "Unix upstream",
    ),
    server_rows(
        "pgbench",
        "pgbench select-only, 16 clients",
        servers.POSTGRES,
        [rate(1.25), Target("rate", Rule.HIGHER, 1, UNIX)],
        unit="transactions",
    ),
    server_rows(
        "memcached",
        "memcached, 4 threads",
        servers.MEMCACHED,
        [Target("rate", Rule.HIGHER, 4, every_round=True)],
    ),
    server_rows("redis", "redis GET, 50 clients", servers.REDIS, [rate(10)]),
]

# The chart keeps this order.
ROWS = [
    *(top for top, _ in SERVERS),
    Row(
        "loaded-iperf3",
        "iperf3, four streams",
        versus(servers.iperf3_streams, streams=4, pinned=False),
        [rate(2.25)],
        "Gb",
    ),
    *(half for _, half in SERVERS),
    Row("one-core", "both ends on one core", versus(workloads.echo, shared_cpus=1), [rate(2)]),
    Row(
        "eight-pairs",
        "8 busy pairs on 2 cores",
        versus(workloads.echo, pairs=8, shared_cpus=2),
        [rate(2)],
    ),
    Row(
        "threads",
        "a thread for each of 1,000 connections",
        versus(crowds.thread_for_each),
        [rate(1.5)],
    ),
    Row(
        "half-core",
        "redis in a cgroup with half a core",
        versus(servers.redis_in_half_a_core) | on_unix(servers.redis_in_half_a_core),
        [rate(2)],
    ),
    Row(
        "neighbour",
        "a CPU-bound job beside a busy pair",
        versus(crowds.job_beside_a_pair),
        [rate(0.96)],
        "M steps",
    ),
    *(
        Row(
            f"short-{clients}",
            f"connections of 100 to 200 requests, {clients} at a time",
            versus(servers.redis_short_connections, clients=clients),
            [rate(1.5)],
        )
        for clients in (1, 16)
    ),
    Row(
        "reconnect",
        "a new connection for each request",
        versus(servers.redis_reconnecting),
        [rate(0.96)],
    ),
    Row(
        "namespaces",
        "redis between two network namespaces",
        versus(servers.redis_between_namespaces),
        [rate(0.96)],
    ),
    *(
        Row(
            f"one-end-{end}",
            f"redis GET, only the {end} preloaded",
            versus(servers.redis_get, "no library", ours=end, clients=50, pinned=False),
            [rate(0.96)],
        )
        for end in ("server", "client")
    ),
    Row(
        "active-connections",
        "10,000 connections, all active",
        versus(crowds.all_active),
        [Target("cpu_us", Rule.AT_MOST, 0.6)],
    ),
    paced_row(100, 1.04),
    paced_row(1000, 1.04),
    paced_row(10_000, 0.8),
    fork_row("idle", "idle sockets", 2),
    fork_row("lanes", "lanes", 10),
    Row(
        "sockperf-latency",
        "sockperf ping-pong, 64 B, pinned",
        versus(workloads.sockperf_ping_pong) | {"floor": partial(workloads.floor, bulk=False)},
        [
            Target(
                "latency_us",
                Rule.LOWER,
                50,
                alternative=Target("latency_us", Rule.AT_MOST, 1.5, against="floor"),
            ),
            Target("p99_us", Rule.LOWER, 10),
        ],
        "round trips",
    ),
    Row(
        "sockperf-throughput",
        "sockperf throughput, 64 B, pinned",
        versus(workloads.sockperf_throughput),
        [Target("rate", Rule.HIGHER, 8, alternative=Target("rate", Rule.REACHES, 20e6))],
        "messages",
    ),
    Row(
        "iperf3",
        "iperf3, one stream, pinned",
        versus(servers.iperf3_streams, streams=1, pinned=True)
        | {"floor": partial(workloads.floor, bulk=True)},
        [Target("rate", Rule.HIGHER, 2, alternative=Target("rate", Rule.HIGHER, 0.8, "floor"))],
        "Gb",
    ),
    redis_row(1),
    redis_row(50),
    Row(
        "nginx",
        "nginx small reply, 16 connections, pinned",
        versus(servers.nginx_small_reply),
        [rate(4)],
    ),
    Row(
        "pgbench",
        "pgbench select-only, 1 client, pinned",
        versus(servers.pgbench_select),
        [rate(1.5)],
        "transactions",
    ),
    *(
        Row(
            f"io-{kind}",
            f"{kind} I/O, 64 B",
            versus(workloads.file_and_pipe_io, "no library", pipe=kind == "pipe"),
            [rate(0.95)],
            "blocks",
        )
        for kind in ("file", "pipe")
    ),
    Row(
        "paced-spinning",
        "100 requests a second, RSRS_SPIN_US=1000000",
        versus(workloads.echo, rate=100, spin_us=1_000_000),
        [Target("latency_us", Rule.LOWER, 10)],
    ),
    Row(
        "idle-connections",
        "1 busy connection beside 10,000 idle ones",
        {
            "none idle": partial(workloads.echo, preloaded="both"),
            "10,000 idle": partial(workloads.echo, preloaded="both", idle=10_000),
        },
        [Target("latency_us", Rule.AT_MOST, 1.2)],
    ),
    Row(
        "busy-connections",
        "1,000 busy connections against 100",
        {f"{n:,} busy": partial(workloads.echo, preloaded="both", busy=n) for n in (100, 1000)},
        [rate(0.7)],
    ),
    Row(
        "start",
        "starting /bin/true",
        versus(workloads.start_true, "no library"),
        [Target("latency_us", Rule.AT_MOST_MORE, 300)],
        "starts",
    ),
    memory_row("cold", "a cold connection in an epoll set", memory.cold, 512),
    memory_row("small", "a connection with small messages", memory.small_messages, 64 << 10),
    memory_row("bulk", "a connection with a bulk flow", memory.bulk, 2 << 20),
    # Last, so that no guest runs beside the other rows.
    rstream_row(
        "latency", "64 B latency", Transfer(64, 1, 2000), Target("latency_us", Rule.LOWER, 1)
    ),
    rstream_row("throughput", "64 KiB throughput", Transfer(65536, 200, 1), rate(1)),
    rstream_row("messages", "64 B messages", Transfer(64, 10_000, 1), rate(3)),
    promoted_row("iperf3", "iperf3, one stream", promoted.iperf3_stream, "Gb"),
    promoted_row("redis", "redis GET, 2 clients", promoted.redis_get),
    promoted_row("memcached", "memcached, 2 clients", promoted.memcached),
    promoted_row("nginx", "nginx small reply, 2 connections", promoted.nginx_small_reply),
    promoted_row(
        "pgbench", "pgbench select-only, 2 clients", promoted.pgbench_select, "transactions"
    ),
]
