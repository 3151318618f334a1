"""Unmodified programs on direct rsockets between two machines."""

import pytest

from support.apps import iperf3, redis
from support.ends import End, Ends


@pytest.fixture
def ends(rdma_host, rdma_peer):
    return Ends.on(rdma_host, rdma_peer, "both", RSRS_CONNECT="rdma-first")


@pytest.mark.parametrize("options", [[], ["--reverse"]], ids=["upload", "download"])
def test_iperf3(ends, options):
    server = iperf3.serve(ends.server)
    server.wait_for_rdma()
    sender = ends.server.host if options else ends.client.host
    with sender.sending_rdma(size=16 << 20):
        iperf3.run(ends.client, server, "--bytes", "32M", *options)
    ends.assert_carried("rdma", share=1.0)


def test_iperf3_serves_a_plain_client(ends, roce):
    server = iperf3.serve(ends.server)
    server.wait_for_rdma()
    iperf3.run(End(ends.client.host), server, "--time", 1)
    ends.assert_only_tcp()


def test_redis_serves_rdma_and_plain_clients_at_once(ends, roce):
    server, plain = redis.serve(ends.server), End(ends.client.host)
    server.wait_for_rdma()
    load = redis.benchmark_command(server, "-c", 4, "-n", 1000, "incr", "counter")
    with ends.client.host.sending_rdma(packets=1000):
        for client in [end.start(load) for end in (ends.client, plain)]:
            client.finish()
    value = "0123456789" * 10000
    assert redis.cli(ends.client, server, "set", "large", value) == "OK"
    for end in (ends.client, plain):
        assert redis.cli(end, server, "get", "counter") == "2000"
        assert redis.cli(end, server, "get", "large") == value
    assert server.process.stop() == 0
    ends.client.log().assert_carried("rdma", share=1.0)
    ends.server.log().assert_carried("rdma")


def test_a_client_falls_back_to_a_plain_server(ends):
    server = redis.serve(End(ends.server.host))
    redis.get(ends.client, server, 200, "-c", 1)
    ends.assert_only_tcp()
