"""`rsrs ping`, against itself and against rdma-core's rping."""

import re
import signal

import pytest

from support.tool import rsrs, tool

SUMMARY = r"(\d+) rounds, passed\nround min/median/p99/max = ([\d.]+)/[\d.]+/[\d.]+/([\d.]+) us\n$"


def ping(host, program):
    # rping's notices would land in the middle of its texts.
    quiet = ["sh", "-c", 'exec rping "$@" 2>/dev/null', "rping"]
    return quiet if program == "rping" else [tool(host), "ping"]


def serve(host, program, *options, address=None):
    port = host.free_port()
    command = [*ping(host, program), "-s", "-a", address or host.address, "-p", port, *options]
    return host.serve(command, port, rdma=True), ["-c", "-a", address or host.address, "-p", port]


def rounds(output):
    count, least, most = re.search(SUMMARY, output).groups()
    assert 0 < float(least) <= float(most)
    return int(count)


@pytest.mark.parametrize(
    ("server", "client"), [("rping", "ours"), ("ours", "rping"), ("ours", "ours")]
)
@pytest.mark.parametrize("size", [64, 65535])
def test_rounds(rdma_host, rdma_peer, server, client, size):
    shared = ["-S", size, "-v"]
    serving, target = serve(rdma_host, server, *shared)
    options = [*target, *shared, "-C", 5, "-V", "-I", rdma_peer.address]
    with rdma_peer.sending_rdma(5 * size):
        outputs = {"": rdma_peer.run([*ping(rdma_peer, client), *options])}
    outputs["server "] = serving.finish()
    texts = [re.findall(rf"^{end}ping data: (.*)", text, re.M) for end, text in outputs.items()]
    assert texts[0] == texts[1] and [len(text) for text in texts[0]] == [size - 1] * 5
    assert texts[0][4].startswith("rdma-ping-4: EFGH")
    for program, output in zip((client, server), outputs.values(), strict=True):
        assert program == "rping" or rounds(output) == 5


def test_ipv6(rdma_host, rdma_peer):
    server, target = serve(rdma_host, "ours", address=rdma_host.address6)
    assert rounds(rdma_peer.run([tool(rdma_peer), "ping", *target, "-C", 3, "-V"])) == 3
    assert rounds(server.finish()) == 3


@pytest.mark.parametrize(("options", "status"), [([], 0), (["-C", 10**9], 1)])
def test_ctrl_c(rdma_host, rdma_peer, options, status):
    server, target = serve(rdma_host, "ours")
    client = rdma_peer.start([tool(rdma_peer), "ping", *target, "-v", *options])
    client.wait_for_output("rdma-ping-2:")
    assert client.stop(signal.SIGINT) == status and "round min/median" in client.output
    assert f"{rounds(server.finish())} rounds" in client.output


def test_stopping_a_server_with_clients(rdma_host, rdma_peer):
    server, target = serve(rdma_host, "ours", "-P")
    clients = [rdma_peer.start([tool(rdma_peer), "ping", *target, "-v"]) for _ in range(2)]
    for client in clients:
        client.wait_for_output("rdma-ping-2:")
    assert server.stop(signal.SIGINT) == 0 and rounds(server.output) >= 6
    assert [client.wait() for client in clients] == [1, 1]


def test_failures(rdma_host, rdma_peer):
    server, target = serve(rdma_host, "ours", "-P")
    status, output = rsrs(rdma_peer, "ping", *target, "-S", 65)
    assert status == 1 and "0 rounds, failed" in output, output
    server.wait_for_output("exceed this server's -S 64")
    assert rsrs(rdma_peer, "ping", *target, "-C", 1)[0] == 0
    status, output = rsrs(rdma_host, "ping", "-s", *target[1:])
    assert status == 1 and "cannot listen" in output, output
    server.signal(signal.SIGSTOP)
    status, output = rsrs(rdma_peer, "ping", *target, "-W", 0.5)
    assert status == 1 and "no answer" in output, output
    server.signal(signal.SIGCONT)
    assert server.stop() == 1
    status, output = rsrs(rdma_peer, "ping", *target)
    assert status == 1 and "refused" in output, output


def test_many_clients(rdma_host, rdma_peer, full):
    total, at_once = (4096, 128) if full else (16, 8)
    server, target = serve(rdma_host, "ours", "-P")
    held = ["ls", f"/proc/{server.pid}/task"]
    client = " ".join(map(str, [tool(rdma_peer), "ping", *target, "-C", 3, "-V"]))
    # One process that started them all could not keep so many running.
    lane = f"for _ in $(seq {total // at_once}); do {client} || echo failure; done"
    script = f"for _ in $(seq {at_once}); do ({lane}) & done; wait"
    output = rdma_peer.run(["sh", "-c", script], timeout=3600 if full else 120)
    assert output.count("3 rounds, passed") == total and "failure" not in output
    server.wait_until(lambda: len(rdma_host.run(held).split()) == 1, "the end of its threads")
    assert server.stop() == 0 and f"{total} clients, 0 with errors" in server.output
    assert rounds(server.output) == 3 * total


@pytest.mark.parametrize(
    "words", [[], ["-c"], ["-s", "-c", "-a", "::1"], ["-s", "-S", 0], ["-c", "-a", "::1", "-P"]]
)
def test_usage_errors(host, words):
    assert rsrs(host, "ping", *words)[0] == 2
