"""Current releases of widely used software, with no settings, carry most of their bytes off TCP."""

import pytest

from support import software
from support.ends import Ends
from support.software import WORKLOADS

# Of all bytes, including those before the promotion.
SHARE = 0.8


def workload_named(name):
    program = WORKLOADS[name].version[0]
    if str(program).startswith(str(software.INSTALLED)) and not program.exists():
        pytest.skip(f"{program} is missing: scripts/test installs it, with micromamba")
    return WORKLOADS[name]


@pytest.mark.parametrize("name", WORKLOADS)
def test_on_shared_memory(host, full, name):
    workload, ends = workload_named(name), Ends.on(host, host, "both")
    run = workload.run(ends, 10 * workload.rounds if full else workload.rounds // 2)
    shares = [software.share(ends, port, "shm") for port in run.ports]
    print("shares by hop:", *(f"{share:.1%}" for share in shares))
    assert min(shares) >= SHARE


@pytest.mark.usefixtures("roce")
@pytest.mark.parametrize("name", [pytest.param("node22", marks=pytest.mark.full), "mariadb"])
def test_on_rdma(promoting, full, name):
    run = workload_named(name).run(promoting, 3000 if full else 400, connections=1)
    share = software.share(promoting, run.ports[0], "rdma")
    print(f"{share:.1%} of the bytes were on RDMA")
    # A short run spends much of its time before the promotion.
    assert share >= SHARE if full else share > 0
