"""The parts of the rsocket API that libc has no name for (tests/c/rsockets)."""

import subprocess

from support.suites import Suite

SUITE = Suite("rsockets")


def tagged(tag):
    names = subprocess.check_output([SUITE.binary, "--list", tag], text=True).split()
    assert names
    return names


def test_without_rdma(host):
    SUITE.run(host, *tagged("tcp"), env=host.preload().env)


def test_over_rdma(rdma_host):
    with rdma_host.sending_rdma():
        SUITE.run(rdma_host, *tagged("rdma"), path="rdma", env=rdma_host.preload().env)
