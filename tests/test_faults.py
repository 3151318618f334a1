"""Dying peers, starvation, bad peers, other users and namespaces, within one host."""

import subprocess

import pytest

from support.suites import Suite

SUITE = Suite("faults")
LONG_LIMIT = 1800


def tagged(tag):
    names = subprocess.check_output([SUITE.binary, "--list", tag], text=True).split()
    assert names, f"no case is tagged {tag}"
    return names


def run(host, *cases, path="shm", **settings):
    """`tcp` is the bare kernel, which shows that a case asks for no more than TCP gives."""
    env = settings if path == "tcp" else host.preload(RSRS_PROMOTE_AFTER=4, **settings).env
    print(SUITE.run(host, *cases, path=path, env=env, timeout=LONG_LIMIT))


@pytest.mark.parametrize("path", ["tcp", "shm"])
@pytest.mark.parametrize("case", tagged("dying"))
def test_dying_peer(host, full, case, path):
    long = {"TEST_KILLS": 2000, "TEST_HANG_SECONDS": LONG_LIMIT}
    run(host, case, path=path, **(long if full else {"TEST_HANG_SECONDS": 120}))


def test_peer_killed_inside_a_send(host, full):
    stride = 1 if full else 13
    run(host, *tagged("instructions"), TEST_STEP_STRIDE=stride, TEST_HANG_SECONDS=LONG_LIMIT)
