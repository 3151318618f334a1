"""One run of each small workload, with its result and path checked.

`preloaded` names the ends that get the library: both, server, client or neither.
"""

import os
import time
from dataclasses import replace
from statistics import fmean, mean, median, quantiles

from support.apps import rstream, sockperf
from support.apps.result import number
from support.ends import Ends

from .model import Sample, values
from .rig import Rig, fast_share, metered, printed, tool


def floor(rig: Rig, *, bulk: bool) -> Sample:
    with rig.host() as host:
        output = host.run([tool("floor"), *rig.cpus])
    if bulk:
        return Sample(rate=number(r"gbit_per_s (\S+)", output))
    return Sample(latency_us=number(r"latency_us (\S+)", output))


def sockperf_ping_pong(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        server = sockperf.serve(ends.server)
        sample = metered(
            ends.client.host,
            [server.process],
            lambda: sockperf.ping_pong(ends.client, server, rig.seconds),
        )
        return replace(sample, fast_share=fast_share(ends))


def sockperf_throughput(rig: Rig, preloaded: str) -> Sample:
    with rig.ends(preloaded) as ends:
        server = sockperf.serve(ends.server)
        sample = metered(
            ends.client.host,
            [server.process],
            lambda: sockperf.throughput(ends.client, server, rig.seconds),
        )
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
    pinned: bool = True,
) -> Sample:
    """Pairs of echo.c. With `shared_cpus`, all of them run on that many CPUs."""
    shared = ",".join(map(str, rig.cpus[:shared_cpus]))
    settings = {} if spin_us is None else {"RSRS_SPIN_US": spin_us}
    with rig.ends(preloaded, shared, pinned=pinned, **settings) as ends:
        ports = [ends.server.host.free_port() for _ in range(pairs)]
        servers = [ends.server.serve([tool("echo"), "server", port], port) for port in ports]
        load = [rig.seconds, busy, idle, rate]
        clients = [
            ends.client.start([tool("echo"), "client", server.port, server.process.pid, *load])
            for server in servers
        ]
        samples = [printed(client.finish()) for client in clients]
        share = fast_share(ends, only_promoted=bool(shared or (rate and spin_us is None)))
        return Sample(
            sum(values(samples, "rate")),
            median(values(samples, "latency_us")),
            max(values(samples, "p99_us")),
            fmean(values(samples, "cpu_us"), weights=values(samples, "rate")),
            fast_share=share,
            p999_us=max(values(samples, "p999_us")),
        )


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
    env = {"LD_PRELOAD": str(rig.library), **rig.settings} if preloaded == "both" else {}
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
        ends = Ends.on(host, host, preloaded, **rig.settings)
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
