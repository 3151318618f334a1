"""The harness itself: a check that cannot fail would prove nothing about the library."""

import signal

import pytest

from support.apps import rstream
from support.ends import Ends
from support.log import Log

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


def test_upstream_alone_crosses_the_cable(rdma_host, rdma_peer):
    with rdma_peer.sending_rdma(packets=100):
        result = rstream.run(Ends.on(rdma_host, rdma_peer, "neither"), rstream.Transfer(64, 100, 1))
    assert result.rate > 0
