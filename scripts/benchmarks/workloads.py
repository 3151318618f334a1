"""One run of each workload, with its result and path checked.

`preloaded` names the ends that get the library: both, server, client or neither.
"""

import os
import time
from dataclasses import replace
from statistics import mean, median, quantiles

from support.apps import iperf3, nginx, postgres, redis, rstream, sockperf
from support.apps.result import number
from support.ends import Ends

from .model import Sample
from .rig import Rig, fast_share, metered, tool


def floor(rig: Rig, *, bulk: bool) -> Sample:
    with rig.host() as host:
        output = host.run([tool("floor"), *rig.cpus])
    if bulk:
        return Sample(rate=number(r"gbit_per_s (\S+)", output))
    return Sample(latency_us=number(r"latency_us (\S+)", output))


def sockperf_ping_pong(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        server = sockperf.serve(ends.server)
        sample = metered(ends, server, lambda: sockperf.ping_pong(ends.client, server, rig.seconds))
        return replace(sample, fast_share=fast_share(ends))


def sockperf_throughput(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        server = sockperf.serve(ends.server)
        sample = metered(
            ends, server, lambda: sockperf.throughput(ends.client, server, rig.seconds)
        )
        return replace(sample, fast_share=fast_share(ends))


def iperf3_stream(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        server = iperf3.serve(ends.server)
        sample = metered(ends, server, lambda: iperf3.run(ends.client, server, "-t", rig.seconds))
        return replace(sample, fast_share=fast_share(ends))


def _redis_get(ends: Ends, seconds: float, options: list[object], *, unix: bool = False) -> Sample:
    path = ends.server.host.folder / "redis.sock"
    server = redis.serve(ends.server, *(["--unixsocket", path] if unix else []))
    options = [*options, "-s", path] if unix else options
    # redis-benchmark takes a count and no duration, so two shorter runs find the count.
    requests = 10_000
    for duration in (seconds / 4, seconds):
        requests = int(redis.get(ends.client, server, requests, *options).rate * duration) + 1
    return metered(ends, server, lambda: redis.get(ends.client, server, requests, *options))


def redis_get(rig: Rig, preloaded: str, clients: int, *, unix: bool = False) -> Sample:
    with rig.ends(preloaded) as ends:
        sample = _redis_get(ends, rig.seconds, ["-c", clients], unix=unix)
        return replace(sample, fast_share=fast_share(ends))


def redis_reconnecting(rig: Rig, preloaded: str) -> Sample:
    options: list[object] = ["-c", 1, "-k", 0]
    # A line of log for each connection would be measured too, so the path is checked apart.
    with rig.ends(preloaded) as ends:
        redis.get(ends.client, redis.serve(ends.server), 100, *options)
        ends.assert_only_tcp()
    with rig.ends(preloaded, RSRS_LOG="off") as ends:
        server = redis.serve(ends.server)
        # Few enough that the ports in TIME_WAIT do not use up the ephemeral range.
        return metered(ends, server, lambda: redis.get(ends.client, server, 10_000, *options))


def nginx_small_reply(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        server = nginx.serve(ends.server, workers=1)
        assert ends.client.run(nginx.curl_command(nginx.url(server, "small"))) == nginx.SMALL_REPLY
        wrk = nginx.wrk_command(server, "small", connections=16, seconds=rig.seconds)
        sample = metered(ends, server, lambda: nginx.wrk_result(ends.client.run(wrk)))
        return replace(sample, fast_share=fast_share(ends))


def pgbench_select(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        server = postgres.serve(ends.server)
        options = ["--select-only", "-c", 1, "-T", rig.seconds]
        sample = metered(ends, server, lambda: postgres.pgbench(ends.client, server, *options))
        return replace(sample, fast_share=fast_share(ends))


def echo(
    rig: Rig,
    preloaded: str,
    *,
    busy: int = 1,
    idle: int = 0,
    rate: int = 0,
    pairs: int = 1,
    shared_cpus: int = 0,
    spin_us: int | None = None,
) -> Sample:
    """Pairs of echo.c. With `shared_cpus`, all of them run on that many CPUs."""
    shared = ",".join(map(str, rig.cpus[:shared_cpus]))
    settings = {} if spin_us is None else {"RSRS_SPIN_US": spin_us}
    with rig.ends(preloaded, shared, **settings) as ends:
        ports = [ends.server.host.free_port() for _ in range(pairs)]
        servers = [ends.server.serve([tool("echo"), "server", port], port) for port in ports]
        load = [rig.seconds, busy, idle, rate]
        clients = [
            ends.client.start([tool("echo"), "client", server.port, server.process.pid, *load])
            for server in servers
        ]
        outputs = [client.finish() for client in clients]
        rates, medians, p99s, cpus = (
            [number(rf"{name} (\S+)", output) for output in outputs]
            for name in ("rate", "median_us", "p99_us", "cpu_us")
        )
        share = fast_share(ends, only_promoted=bool(shared or (rate and spin_us is None)))
        return Sample(sum(rates), median(medians), max(p99s), mean(cpus), fast_share=share)


def file_and_pipe_io(rig: Rig, preloaded: str, *, pipe: bool) -> Sample:
    """dd in blocks of 64 bytes, so that the cost of each call shows."""
    blocks = 400_000 * rig.seconds
    produce = f"dd if=/dev/zero bs=64 count={blocks} status=none"
    script = f"{produce} | dd of=/dev/null bs=64 iflag=fullblock"
    if not pipe:
        script = f"{produce} of=file && dd if=file of=/dev/null bs=64"
    with rig.ends(preloaded) as ends:
        start = time.perf_counter()
        process = ends.client.start(["env", "LC_ALL=C", "sh", "-c", script])
        output = process.finish()
        elapsed = time.perf_counter() - start
        assert f"{blocks}+0 records out" in output, output
        ends.assert_only_tcp()
        cpu_us = rig.agent.cpu_seconds(process.pid) / blocks * 1e6
        return Sample(blocks / elapsed, cpu_us=cpu_us)


def start_true(rig: Rig, preloaded: str) -> Sample:
    env = {"LD_PRELOAD": str(rig.library)} if preloaded == "both" else {}
    with rig.host() as host:
        assert not host.run(["/bin/true"], env), "the library did not load quietly"
    allowed, times_us, cpus_us = os.sched_getaffinity(0), [], []
    os.sched_setaffinity(0, rig.cpus[:1])
    try:
        for _ in range(300 * rig.seconds):
            start = time.perf_counter()
            _, status, usage = os.wait4(os.posix_spawn("/bin/true", ["true"], env), 0)
            times_us.append((time.perf_counter() - start) * 1e6)
            cpus_us.append((usage.ru_utime + usage.ru_stime) * 1e6)
            assert status == 0, f"/bin/true ended with status {status}"
    finally:
        os.sched_setaffinity(0, allowed)
    p99_us = quantiles(times_us, n=100)[-1]
    return Sample(1e6 / mean(times_us), median(times_us), p99_us, mean(cpus_us))


def rstream_over_rdma(rig: Rig, preloaded: str, transfer: rstream.Transfer) -> Sample:
    """Both ends on one machine. A short run verifies the data, which the timed one does not."""
    with rig.rdma_machines[0].host(rig.library) as host:
        ends = Ends.on(host, host, preloaded)
        rstream.run(ends, replace(transfer, count=min(transfer.count, 10), iterations=2))
        timed = replace(transfer, iterations=transfer.iterations * rig.seconds)
        known = len(host.processes)
        with host.sending_rdma(timed.size * timed.messages):
            result = rstream.run(ends, timed, verify=False)
        ends.assert_carried("rdma", share=1.0)
        cpu = sum(host.agent.cpu_seconds(each.pid) for each in host.processes[known:])
        return Sample(
            result.rate,
            result.latency_us if transfer.count == 1 else None,
            cpu_us=cpu / result.operations * 1e6,
            fast_share=1.0,
        )
