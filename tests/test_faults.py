"""Dying peers, starvation, bad peers, other users and namespaces, within one host."""

import re
import resource

import pytest

from support.suites import Suite

SUITE = Suite("faults")
LONG_LIMIT = 1800


def run(host, *cases, path="shm", **settings):
    """`tcp` is the bare kernel, which shows that a case asks for no more than TCP gives."""
    loaded = {"LD_PRELOAD": host.library, "RSRS_PROMOTE_AFTER": 4} if path != "tcp" else {}
    print(SUITE.run(host, *cases, path=path, env=loaded | settings, timeout=LONG_LIMIT))


@pytest.mark.parametrize("path", ["tcp", "shm"])
@pytest.mark.parametrize("case", SUITE.tagged("dying"))
def test_dying_peer(host, full, case, path):
    long = {"TEST_KILLS": 2000, "TEST_HANG_SECONDS": LONG_LIMIT}
    run(host, case, path=path, **(long if full else {"TEST_HANG_SECONDS": 120}))


def test_peer_killed_inside_a_send(host, full):
    stride = 1 if full else 13
    run(host, *SUITE.tagged("instructions"), TEST_STEP_STRIDE=stride, TEST_HANG_SECONDS=LONG_LIMIT)


@pytest.mark.parametrize("path", ["tcp", "shm"])
@pytest.mark.parametrize("case", SUITE.tagged("starving"))
def test_starving(host, case, path):
    run(host, case, path=path)


@pytest.mark.parametrize("case", SUITE.tagged("set-up") + SUITE.tagged("lane"))
def test_failing_set_up_or_bad_peer(host, full, case):
    long = {"TEST_SCRIBBLES": 5000, "TEST_HANG_SECONDS": LONG_LIMIT}
    run(host, case, **(long if full else {"TEST_HANG_SECONDS": 120}))


@pytest.mark.root
@pytest.mark.parametrize("case", SUITE.tagged("root"))
def test_other_users_and_namespaces(host, case):
    run(host, case)


def test_nothing_grows_with_the_descriptor_limit(host):
    def footprint(limit):
        limited, loaded = ["prlimit", f"--nofile={limit}"], f"LD_PRELOAD={host.library}"
        status = host.run(
            [*limited, "env", loaded, SUITE.binary, "--role", "footprint"], {"TEST_PATH": "shm"}
        )
        host.run([*limited, "strace", "-o", "trace", "-E", loaded, "true"])
        sizes = dict(re.findall(r"(FDSize|VmSize):\s+(\d+)", status))
        return sizes["FDSize"], sizes["VmSize"], len(host.read("trace").splitlines())

    _, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert highest >= 4096
    assert footprint(highest) == footprint(1024)


def test_soak(host, full):
    seconds = 1800 if full else 4
    env = {"LD_PRELOAD": host.library, "TEST_SECONDS": seconds, "TEST_HANG_SECONDS": seconds + 120}
    print(Suite("soak").run(host, path="shm", env=env, timeout=seconds + 130))
