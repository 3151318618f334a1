"""Loads a service with the usual generator for it, or with load.c."""

import re
from collections.abc import Hashable
from statistics import quantiles

from support.apps import nginx, postgres
from support.apps.result import Result, number
from support.ends import End

from .model import Sample
from .rig import Rig, family, metered, printed, tool
from .services import Service

# pgbench's first transactions fill the caches of its new server.
PGBENCH_WARM_UP_US = 300_000


def redis_requests(end: End, service: Service, requests: int, *options: object) -> Result:
    """redis-benchmark fails on an error reply. Its percentiles come in steps of 8 µs."""
    load = ["-t", "get", "-n", requests, "--precision", 3, *options]
    output = end.run(["redis-benchmark", *service.redis_options, *load])
    assert number(r"(\d+) requests completed", output) >= requests, output
    steps = re.findall(r"([\d.]+)% <= ([\d.]+) milli", output.partition("Cumulative dist")[0])
    median, p99, p999 = (
        next(float(time) * 1000 for share, time in steps if float(share) >= percent)
        for percent in (50, 99, 99.9)
    )
    return Result(requests, number(r"throughput summary: ([\d.]+)", output), median, p99, p999)


def redis_benchmark(rig: Rig, end: End, service: Service, clients: int = 50) -> Sample:
    """It takes a count and no duration. The last round's rate gives the count, or a trial does."""
    key: Hashable = ("redis rate", rig.variant)

    def run(requests: float) -> Result:
        return redis_requests(end, service, int(requests) + 1, "-c", clients)

    rate = rig.once(key, lambda: run(run(2000 + 200 * clients).rate / 4).rate)
    sample = metered(end.host, service.processes, lambda: run(rate * rig.seconds))
    rig.kept[key] = sample.rate
    return sample


def wrk(rig: Rig, end: End, service: Service, connections: int = 64, threads: int = 2) -> Sample:
    done = 'function done(_, times) print("p999_us " .. times:percentile(99.9)) end'
    options = [f"-t{threads}", f"-c{connections}", f"-d{rig.seconds}", "--timeout", 60, "--latency"]
    script, url = end.host.write("done.lua", done), f"http://{service.address}:{service.port}/small"

    def run() -> Result:
        output = end.run(["wrk", *options, "-s", script, url])
        it = nginx.wrk_result(output)
        p999_us = number(r"p999_us (\S+)", output)
        return Result(it.operations, it.rate, it.latency_us, it.p99_us, p999_us)

    return metered(end.host, service.processes, run)


def memcaslap(rig: Rig, end: End, service: Service) -> Sample:
    """Nine gets to a set, with values of 100 bytes. It tells no percentiles."""
    load = ["-T", 4, "-c", 32, "-w", "1k", "-X", 100, "-t", f"{rig.seconds}s"]

    def run() -> Result:
        output = end.run(["memcaslap", "-s", f"{service.address}:{service.port}", *load])
        return Result(number(r"Ops: (\d+)", output), number(r"TPS: (\d+)", output))

    return metered(end.host, service.processes, run)


def pgbench(
    rig: Rig,
    end: End,
    service: Service,
    rate: int = 0,
    options: tuple[object, ...] = ("-c", 16, "-j", 2, "-M", "prepared"),
) -> Sample:
    """With a rate, a latency counts from the moment that the transaction was due."""
    target = ["-h", service.path or service.address, "-p", service.port, "-U", "test"]
    load = ["--select-only", "-T", rig.seconds, *options, *(["-R", rate] if rate else [])]
    command = [postgres.program("pgbench"), *target, "--no-vacuum", "--log", *load, "postgres"]

    def run() -> Result:
        output = end.run(command)
        assert number(r"failed transactions: (\d+)", output) == 0, output
        logs = [file.read_text() for file in end.host.folder.glob("pgbench_log.*")]
        lines = [line.split() for log in logs for line in log.splitlines()]
        ended = [(int(line[4]) * 10**6 + int(line[5]), int(line[2])) for line in lines]
        warm = min(ended)[0] + PGBENCH_WARM_UP_US
        steps = quantiles((time for at, time in ended if at >= warm), n=1000)
        count, tps = number(r"processed: (\d+)", output), number(r"tps = ([\d.]+)", output)
        return Result(count, tps, steps[499], steps[989], steps[998])

    return metered(end.host, service.processes, run)


def own_load(
    rig: Rig,
    end: End,
    service: Service,
    *,
    protocol: str,
    connections: int,
    warm_up: int = 150,
    rate: int = 0,
    lifetime: int = 0,
    seconds: float | None = None,
) -> Sample:
    """See load.c."""
    pids = ",".join(str(pid) for each in service.processes for pid in family(each.pid))
    load = [seconds or rig.seconds, connections, warm_up, rate, lifetime]
    return printed(end.run([tool("load"), protocol, service.path or service.port, pids, *load]))
