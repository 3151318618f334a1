"""The harness itself: a check that cannot fail would prove nothing about the library."""

import signal

import pytest

from support.apps import rstream
from support.ends import Ends
from support.log import Log
from support.share import ever_failed, failed_seeds
from support.suites import Suite

LOG = """\
rsrs[7] info: connection 127.0.0.1:4000 -> 127.0.0.1:80 path=shm
rsrs[7] info: closed 127.0.0.1:4000 -> 127.0.0.1:80 path=tcp reason=stdio \
tcp_sent=1 tcp_received=2 shm_sent=3 shm_received=4 rdma_sent=0 rdma_received=0
"""


def test_log_gives_paths_reasons_and_shares():
    log = Log(LOG)
    assert (log.paths, log.reasons) == ({"shm", "tcp"}, {"stdio"})
    log.assert_carried("shm", share=0.7)
    with pytest.raises(AssertionError):
        log.assert_carried("shm", share=0.71)
    with pytest.raises(AssertionError):
        log.assert_carried("rdma")
    with pytest.raises(AssertionError):
        log.assert_only_tcp()


def test_a_share_depends_on_names_alone_and_has_every_regression():
    suite = Suite("differential")
    shares = [set(suite.share(suite.cases, one_in=4, turn=turn)) for turn in range(4)]
    assert set.union(*shares) == set(suite.cases)
    assert set.intersection(*shares) == suite.regressions & set(suite.cases)
    assert {*suite.tagged("regression"), "numbers_are_always_the_lowest_free"} <= suite.regressions
    assert set(suite.share(["a_new_case", *suite.cases], one_in=4)) - {"a_new_case"} == shares[0]


def test_each_case_that_has_failed_still_exists():
    assert failed_seeds()
    for suite, case in ever_failed():
        assert suite == "seed" or case in Suite(suite).cases, f"tests/ever-failed.txt: {case}"


@pytest.mark.parametrize("where", ["host", pytest.param("rdma_host", marks=pytest.mark.rdma)])
def test_failures_and_hangs_are_noticed(request, where):
    host = request.getfixturevalue(where)
    assert host.run(["sh", "-c", "echo $WORD"], {"WORD": "hello"}) == "hello\n"
    with pytest.raises(AssertionError, match="exit status 3"):
        host.run(["sh", "-c", "exit 3"])
    with pytest.raises(AssertionError, match="ended before a listener"):
        host.serve(["true"], host.free_port())
    sleeper = host.start(["sleep", 1000])
    with pytest.raises(AssertionError, match="still running"):
        sleeper.wait(timeout=0.01)
    assert sleeper.stop() == -signal.SIGTERM


@pytest.mark.in_turns
def test_a_guest_survives_patching_its_kernel(guest):
    script = """
        for cpu in 1 2; do while :; do /bin/true; done & done
        for turn in $(seq 200); do echo $((turn % 2)) >/proc/sys/kernel/sched_schedstats; done
        nproc
    """
    assert guest.run(["sh", "-c", script]) == "2\n"


@pytest.mark.rdma
@pytest.mark.in_turns
def test_a_crashed_guest_is_explained_and_replaced(booted_guests, library, guests):
    crashing = booted_guests.machines(in_turns=True)[0].host(library)
    with pytest.raises(OSError, match="Kernel panic - not syncing: sysrq"):
        crashing.run(["sh", "-c", "echo c >/proc/sysrq-trigger"])
    with booted_guests.machines(in_turns=True)[0].host(library) as guest:
        assert "ACTIVE" in guest.run(["rdma", "link"])


def test_upstream_alone_crosses_the_cable(rdma_host, rdma_peer):
    with rdma_peer.sending_rdma(packets=100):
        result = rstream.run(Ends.on(rdma_host, rdma_peer, "neither"), rstream.Transfer(64, 100, 1))
    assert result.rate > 0
