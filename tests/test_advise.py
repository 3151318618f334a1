"""`rsrs advise` gives the right verdict, and leaves the program as it is."""

import json
import signal

import pytest

from support.apps import redis
from support.ends import End
from support.tool import CONTAINER, PYTHON, rsrs, tool

# Pings redis on one connection, for long enough to be seen from outside.
STATIC_CLIENT = r"""
#include <arpa/inet.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
int main(int count, char **words) {
    struct sockaddr_in to = {AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}};
    int end = socket(AF_INET, SOCK_STREAM, 0);
    char answer[7];
    if (connect(end, (void *)&to, sizeof to)) return 1;
    for (time_t last = time(0) + 1; time(0) <= last;)
        if (write(end, "PING\r\n", 6) != 6 || read(end, answer, 7) != 7) return 1;
}
"""


def advise(host, *command, status=0):
    outcome = rsrs(host, "advise", "--json", "--output", "report", *command)
    assert outcome[0] == status, outcome
    return json.loads(host.read("report"))


def codes(port):
    return [obstacle["code"] for obstacle in port["obstacles"]]


@pytest.mark.redis
def test_a_busy_client_gains_and_the_estimate_holds(host):
    server = redis.serve(End(host))
    [port] = advise(host, *redis.benchmark_command(server, "-t", "get", "-n", 40_000, "-c", 4))[
        "ports"
    ]
    assert (port["port"], port["role"], port["peer"]) == (server.port, "client", "this-host")
    assert (port["verdict"], port["path"], port["is_sampled"]) == ("yes", "shm", False)
    # One more connection asks for the server's configuration.
    assert port["connections"] == 5 and port["median_calls"] > 10_000 and port["fast_share"] > 0.95
    assert f"redis-server ({server.process.pid}), is restarted" in port["conditions"][0]
    loaded = End(host, host.preload())
    redis.get(loaded, redis.serve(End(host, host.preload())), 40_000, "-c", 4)
    loaded.log().assert_carried("shm", share=0.5)


@pytest.mark.redis
def test_a_connection_for_each_request(host):
    command = redis.benchmark_command(
        redis.serve(End(host)), "-t", "get", "-n", 500, "-k", 0, "-c", 1
    )
    [port] = advise(host, *command)["ports"]
    assert (port["verdict"], port["fast_share"], codes(port)) == ("no", 0, ["not-busy"])
    assert port["connections"] in (501, 502) and port["median_calls"] == 2
    _, text = rsrs(host, "advise", *command)
    assert "would stay on TCP" in text and "Keep connections alive" in text


@pytest.mark.redis
def test_a_static_program(host):
    host.run(["gcc", "-static", "-o", "client", host.write("client.c", STATIC_CLIENT)])
    report = advise(host, "./client", redis.serve(End(host)).port)
    [port] = report["ports"]
    assert "statically linked" in report["program_obstacle"]
    assert (port["verdict"], codes(port), port["connections"]) == ("no", ["program"], 1)
    assert port["is_sampled"] and port["bytes"] > 0


@pytest.mark.redis
def test_a_go_program(host):
    port = host.free_port()
    host.serve(["socat", f"TCP-LISTEN:{port},bind={host.address}", "SYSTEM:sleep 1"], port)
    url = f"http://{host.address}:{port}"
    report = advise(host, "promtool", "query", "instant", url, "up", status=1)
    [port] = report["ports"]
    assert port["verdict"] == "no" and "Go program" in port["obstacles"][0]["finding"]


@pytest.mark.redis
@pytest.mark.root
def test_a_peer_that_no_fast_path_reaches(host):
    script = f"""mount -t tmpfs none /run; ip netns add far
        ip link add near type veth peer name far netns far; mount -t sysfs none /sys
        ip address add 192.0.2.1/24 dev near; ip link set near up
        ip -n far address add 192.0.2.2/24 dev far; ip -n far link set far up
        mount -t tmpfs none /sys/class; mkfifo ready; exec 3<>ready
        nsenter --net=/run/netns/far redis-server --protected-mode no --save '' >&3 &
        grep -q 'Ready to accept' <&3
        {tool(host)} advise -j -o report redis-benchmark -h 192.0.2.2 -t get -n 5000 -c 1 -q"""
    host.run([*CONTAINER, "bash", "-ec", script])
    [port] = json.loads(host.read("report"))["ports"]
    assert (port["verdict"], port["peer"]) == ("no", "other-host")
    assert "no-rdma-device" in codes(port)


@pytest.mark.redis
def test_a_peer_on_another_host_with_rdma(guests, rdma_host, rdma_peer):
    command = redis.benchmark_command(redis.serve(End(rdma_peer)), "-t", "get", "-n", 1000, "-c", 1)
    [port] = advise(rdma_host, *command)["ports"]
    assert (port["verdict"], port["peer"], port["path"]) == ("yes", "other-host", "rdma")
    assert f"rsrs doctor {rdma_peer.address}" in port["conditions"][1]


@pytest.mark.redis
def test_a_server_is_stopped_through_the_tool(host):
    port = host.free_port()
    command = ["redis-server", "--bind", host.address, "--port", port, "--save", ""]
    watched = host.serve([tool(host), "advise", *command], port)
    host.run(["redis-benchmark", "-p", port, "-t", "get", "-n", 5000, "-c", 2], host.preload().env)
    assert watched.stop() == 0 and not host.preloads[0].log().bytes_on("shm")
    report = watched.output.split("rsrs watched")[1]
    assert f"Port {port}, as server: would be accelerated" in report
    assert "No speed-up was measured" in report and max(map(len, report.splitlines())) <= 80


def test_a_reason_of_the_library_comes_with_its_fix(host):
    code = """if True:
        import socket
        listener = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(listener.getsockname())
        client.send(b"!", socket.MSG_OOB)"""
    [port] = advise(host, *PYTHON, "-c", code)["ports"]
    assert codes(port) == ["urgent-data"] and "only the kernel" in port["obstacles"][0]["fix"]


def test_the_program_runs_as_it_would(host):
    look = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; cat; exit 7"
    script = f"""trap '' PIPE CHLD; echo input | "$@" sh -c "{look}"; echo status $?"""
    plain = host.run(["bash", "-c", script, "bash", "env"])
    watched = host.run(["bash", "-c", script, "bash", tool(host), "advise", "-o", "report"])
    # The library's log is at a high number.
    assert [
        word for word in watched.split() if not (word.isdigit() and 99 < int(word) < 99999)
    ] == [word for word in plain.split() if not (word.isdigit() and 99 < int(word) < 99999)]
    assert "status 7" in watched and "no TCP connection" in host.read("report")
    assert rsrs(host, "advise", "sh", "-c", "kill -USR1 $$")[0] == -signal.SIGUSR1
    assert rsrs(host, "advise", "no-such-program")[0] == 127
    assert rsrs(host, "advise", "-o", "no/folder", "true")[0] == 125
