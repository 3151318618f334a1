"""`rsrs doctor` between two hosts: whether RDMA reaches the peer, and how fast it is."""

import json
import re

from support.network import dropping_rdma
from support.tool import rsrs, tool


def serve(host):
    port = host.free_port()
    host.start([tool(host), "doctor", "--serve", "--port", port]).wait_for_output("listening")
    return ["--report", host.address, "--port", port]


def test_a_report_measures_each_way_and_describes_both_hosts(rdma_host, rdma_peer, pytestconfig):
    with rdma_host.sending_rdma(1 << 20):
        status, output = rsrs(rdma_host, "doctor", *serve(rdma_peer))
    print(output)
    is_iwarp = pytestconfig.getoption("rdma_device") == "siw"
    shares = dict(
        re.findall(r"^ok +(\w+) +round trip .* (\d+)% on RDMA, bytes verified", output, re.M)
    )
    assert status == 0 and shares.pop("tcp") == "0", output
    assert set(shares) == ({"direct"} if is_iwarp else {"direct", "promoted"}), output
    for topic in "this host", "peer":
        assert re.search(rf"^ok +{topic} +\S+ port 1: .* MTU \d+", output, re.M), output
        assert re.search(rf"^ok +{topic} +memlock ", output, re.M), output


def test_a_report_without_a_server_says_how_to_start_one(host):
    status, output = rsrs(
        host, "doctor", "--json", "--report", host.address, "-p", host.free_port()
    )
    last = json.loads(output)["findings"][-1]
    assert status == 1 and last["topic"] == "peer" and "--serve" in last["fix"], output


def test_a_peer_that_no_rdma_packet_reaches_is_a_problem(rdma_host, rdma_peer, roce, guests):
    with dropping_rdma(rdma_peer):
        _, output = rsrs(rdma_host, "doctor", rdma_peer.address)
    assert re.search(r"^problem +route .* no answer comes", output, re.M), output
