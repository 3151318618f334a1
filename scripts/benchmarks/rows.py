"""The table: each workload with its baseline and its targets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from support.apps.rstream import Transfer

from . import memory, workloads
from .model import Rule, Sample, Target
from .rig import Rig

Variant = Callable[[Rig], Sample]


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    # The baseline, then the variant that is judged, then any that are only reported.
    variants: dict[str, Variant]
    targets: list[Target]
    unit: str = "requests"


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


def redis_row(clients: int) -> Row:
    unix = partial(workloads.redis_get, preloaded="neither", clients=clients, unix=True)
    return Row(
        f"redis-get-{clients}",
        f"redis GET, {clients} client{'s' * (clients > 1)}",
        versus(workloads.redis_get, clients=clients) | {"Unix socket": unix},
        [rate(15)],
    )


def paced_row(requests: int) -> Row:
    return Row(
        f"paced-{requests}",
        f"{requests:,} requests a second",
        versus(workloads.echo, rate=requests),
        [Target("cpu_us", Rule.AT_MOST, 1.25), Target("latency_us", Rule.AT_MOST, 1.05)],
    )


def memory_row(name: str, title: str, workload: Callable[..., Sample], most: int) -> Row:
    target = Target("bytes", Rule.AT_MOST_MORE, most)
    return Row(f"memory-{name}", f"memory of {title}", versus(workload, "no library"), [target])


def rstream_row(name: str, title: str, transfer: Transfer, target: Target) -> Row:
    variants = versus(workloads.rstream_over_rdma, "rdma-core", transfer=transfer)
    return Row(f"rstream-{name}", f"rstream, {title}", variants, [target], "messages")


ROWS = [
    Row(
        "sockperf-latency",
        "sockperf ping-pong, 64 B",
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
        "sockperf throughput, 64 B",
        versus(workloads.sockperf_throughput),
        [rate(30)],
        "messages",
    ),
    Row(
        "iperf3",
        "iperf3, one stream",
        versus(workloads.iperf3_stream) | {"floor": partial(workloads.floor, bulk=True)},
        [Target("rate", Rule.HIGHER, 2, alternative=Target("rate", Rule.HIGHER, 0.8, "floor"))],
        "Gb",
    ),
    redis_row(1),
    redis_row(50),
    Row(
        "nginx", "nginx small reply, 16 connections", versus(workloads.nginx_small_reply), [rate(4)]
    ),
    Row(
        "pgbench",
        "pgbench select-only, 1 client",
        versus(workloads.pgbench_select),
        [rate(1.5)],
        "transactions",
    ),
    Row(
        "reconnect",
        "a new connection for each request",
        versus(workloads.redis_reconnecting),
        [rate(0.95)],
    ),
    Row("one-core", "both ends on one core", versus(workloads.echo, shared_cpus=1), [rate(0.95)]),
    Row(
        "eight-pairs",
        "8 busy pairs on 2 cores",
        versus(workloads.echo, pairs=8, shared_cpus=2),
        [rate(0.95)],
    ),
    *(
        Row(
            f"one-end-{end}",
            f"redis GET, only the {end} preloaded",
            versus(workloads.redis_get, "no library", ours=end, clients=1),
            [rate(0.95)],
        )
        for end in ("server", "client")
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
    *map(paced_row, (100, 1000, 10_000)),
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
        [Target("latency_us", Rule.AT_MOST_MORE, 500)],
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
]
