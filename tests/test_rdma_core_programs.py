"""The other programs of rdma-core, unchanged, on its rsockets or on ours."""

import pytest

from support.apps.result import number
from support.ends import Ends

each_preloaded = pytest.mark.parametrize("preloaded", ["server", "client", "both"])


def run_pair(ends, program, server_options, client_options, address=None):
    """Runs a program that prints its figures only after a good transfer."""
    port, address = ends.server.host.free_port(), address or ends.server.host.address
    server = ends.server.serve([program, "-p", port, *server_options], port, rdma=True)
    output = ends.client.run([program, "-s", address, "-p", port, *client_options])
    for each in (output, server.process.finish()):
        number(r"(?m)^custom .* ([\d.]+)$", each)


@each_preloaded
def test_riostream(rdma_host, rdma_peer, preloaded, full):
    # riostream takes a transfer for complete when its last byte changes. The guests' kernel may
    # copy 32 bytes or more backwards, so each size leaves fewer for the last packet.
    shapes = {"blocking": (2**20 + 24, 1, 1), "async": (4119, 30, 1), "nonblocking": (24, 1, 5)}
    for mode, own_shape in shapes.items():
        for size, count, iterations in shapes.values() if full else [own_shape]:
            ends = Ends.on(rdma_host, rdma_peer, preloaded)
            options = ["-S", size, "-C", count, "-I", iterations, "-T", "verify"]
            # rdma-core's polling client takes its own early POLLHUP for an error.
            client_mode = "blocking" if mode == "async" and preloaded == "server" else mode
            run_pair(ends, "riostream", [*options, "-T", mode], [*options, "-T", client_mode])
            ends.assert_carried("rdma", share=1.0)


USUAL_OPTIONS = [("rstream", ["-f", "name"]), ("rstream", ["-T", "resolve"])]
OPTIONS = [
    *USUAL_OPTIONS,
    ("riostream", ["-f", "ipv6"]),
    ("rstream", ["-f", "ip"]),
    ("rstream", ["-f", "ipv6"]),
    ("rstream", ["-k", 1]),
    ("rstream", ["-i", 200]),
    ("riostream", ["-f", "name"]),
    ("riostream", ["-f", "ip"]),
    ("riostream", ["-i", 200]),
    ("riostream", ["-B", 5000]),
]


@each_preloaded
def test_options(rdma_host, rdma_peer, preloaded, full, pytestconfig):
    if pytestconfig.getoption("rdma_address"):
        pytest.skip("adds a name to /etc/hosts, so it needs the two guests")
    rdma_peer.run(["sh", "-c", f"echo {rdma_host.address} rdma-server >>/etc/hosts"])
    addresses = {"name": "rdma-server", "ipv6": rdma_host.address6}
    for program, option in OPTIONS if full else USUAL_OPTIONS:
        ends = Ends.on(rdma_host, rdma_peer, preloaded)
        options = ["-S", 4099, "-C", 5, "-I", 2, "-T", "verify", "-T", "blocking", *option]
        # By itself riostream listens on IPv4 only.
        bound = ["-b", rdma_host.address6] if option[1] == "ipv6" else []
        run_pair(ends, program, [*options, *bound], options, addresses.get(option[1]))
        ends.assert_carried("rdma", share=1.0)


@each_preloaded
def test_rcopy(rdma_host, rdma_peer, preloaded):
    ends, port = Ends.on(rdma_host, rdma_peer, preloaded), rdma_host.free_port()
    text = "".join(f"{line}\n" for line in range(60_000))
    source, copy = rdma_peer.write("source", text), rdma_host.folder / "copy"
    ends.server.serve(["rcopy", "-p", port], port, rdma=True)
    ends.client.run(["rcopy", source, f"{rdma_host.address}:{copy}", "-p", port])
    ends.assert_carried("rdma", share=1.0)
    assert rdma_host.read(copy) == text


def run_udpong(server, client, count, options):
    ends, port = Ends.on(server, client, "both"), server.free_port()
    process = ends.server.start(["udpong", "-b", server.address, "-p", port, *options])
    process.wait_until(lambda: f":{port:04X} " in server.read("/proc/net/udp"), "a bound socket")
    command = ["udpong", "-s", server.address, "-p", port, "-C", count, "-S", 1000, *options]
    number(r"(?m)^custom .* ([\d.]+)$", ends.client.run(command))
    process.stop()
    return ends.client.log()


def test_udpong(rdma_host, rdma_peer, pytestconfig, full):
    has_datagrams = pytestconfig.getoption("rdma_device") != "siw"
    for mode in ["blocking", "async", "nonblocking"] if full else ["async"]:
        with rdma_peer.sending_rdma(packets=100 * has_datagrams):
            log = run_udpong(rdma_host, rdma_peer, 3000, ["-T", mode])
        log.assert_carried("rdma" if has_datagrams else "tcp", share=0.1)
        # Few rounds: udpong resends after 1 ms without an echo, and each copy is echoed for ever.
        run_udpong(rdma_host, rdma_peer, 10, ["-T", mode, "-T", "echo"])


def test_udpong_without_a_device(host):
    assert run_udpong(host, host, 100, ["-T", "echo"]).reasons == {"udp"}
