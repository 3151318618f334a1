"""`rsrs off` and `rsrs on`."""

import json
import shlex
import shutil
import signal

import pytest

from support.apps import nginx, redis
from support.ends import End, Ends
from support.host import wait_until
from support.programs import PROGRAMS
from support.promotion import RDMA, SHM, TCP, Echo, Steady
from support.tool import CONTAINER, PYTHON, as_user, metrics, rsrs, scene, scenes, stat, tool

# Echoes each byte. It waits in the way that its second argument names.
ECHO = """if True:
    import os, select, socket, sys
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    while True:
        end = listener.accept()[0]
        if sys.argv[2] == "fork" and os.fork():
            end.close()
            continue
        wait = select.epoll() if sys.argv[2] == "epoll" else select.poll()
        wait.register(end, select.POLLIN)
        while (sys.argv[2] == "recv" or wait.poll()) and (byte := end.recv(1)):
            end.send(byte)
"""
# Makes checked round trips at each SIGUSR1, and is idle in between.
BURSTS = """if True:
    import itertools, signal, socket, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    end = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
    for burst in itertools.count():
        for byte in (bytes([number % 256]) for number in range(1000)):
            end.send(byte)
            assert end.recv(1) == byte
        print("burst", burst, flush=True)
        signal.sigwait([signal.SIGUSR1])
"""


def switch(host, position, *pids):
    status, output = rsrs(host, position, "--json", *pids)
    findings = json.loads(output)
    assert status == 0 and {finding["state"] for finding in findings} == {position}, output
    return findings


def burst(client):
    count = client.output.count("burst")
    client.signal(signal.SIGUSR1)
    client.wait_for_output(f"burst {count}")


def echo_and_client(host, wait, before_client=lambda server: None):
    port, env = host.free_port(), host.preload().env
    server = host.serve([*PYTHON, "-c", ECHO, port, wait], port, env)
    before_client(server)
    client = host.start([*PYTHON, "-c", BURSTS, port], env)
    client.wait_for_output("burst 0")
    return server, client


def fast_bytes(host, process):
    totals = metrics(host, process.pid)
    return totals["sent_bytes shm"] + totals["received_bytes shm"]


def burst_until_fast(host, client):
    before = fast_bytes(host, client)
    wait_until(lambda: burst(client) or fast_bytes(host, client) > before + 100, "shared memory")


def cycle(ends, path, cycles):
    """Switches each end in turn, under traffic whose every byte is checked."""
    server = Echo(ends.server)
    client = Steady(ends.client, server)
    sides = [(ends.client.host, client.process.pid), (ends.server.host, server.process.pid)]
    for number in range(cycles):
        client.wait_for(path)
        host, pid = sides[number % 2]
        [finding] = switch(host, "off", pid)
        assert finding["changed"] and finding["still_fast"] == 0
        client.wait_for(TCP, "" if number % 2 else "switched-off")
        switch(host, "on", pid)
    client.wait_for(path)
    totals, name = metrics(*sides[0]), "shm" if path == SHM else "rdma"
    assert totals[f"promotions {name}"] > cycles and totals[f"sent_bytes {name}"] > 0
    assert totals["demotions switched-off"] >= cycles / 2
    client.finish()
    server.process.finish()


def test_cycles_on_shared_memory(host, full):
    cycle(Ends.on(host, host, "both"), SHM, 200 if full else 20)


def test_cycles_on_rdma(roce, promoting, full):
    cycle(promoting, RDMA, 200 if full else 4)


@pytest.mark.parametrize("wait", ["recv", "poll", "epoll"])
@pytest.mark.parametrize("side", ["blocked", "idle"])
def test_a_program_that_makes_no_calls(host, wait, side):
    server, client = echo_and_client(host, wait)
    burst_until_fast(host, client)
    process = server if side == "blocked" else client
    [finding] = switch(host, "off", process.pid)
    assert (finding["were_fast"], finding["connections"]) == (1, 1)
    assert [row["reason"] for row in stat(host, process.pid)] == ["switched-off"]
    before = fast_bytes(host, process)
    burst(client)
    # The peer learns of the switch from the answer to its first message.
    assert fast_bytes(host, process) <= before + (side == "blocked")
    switch(host, "on", process.pid)
    burst_until_fast(host, client)


def test_an_idle_link_ends(roce, rdma_host):
    staged = scene(rdma_host, "fast", RSRS_TRANSPORTS="rdma")
    assert staged.row["path"] == "rdma"
    switch(rdma_host, "off", staged.pid)
    assert [row["reason"] for row in stat(rdma_host, staged.pid)] == ["switched-off"] * 2


@pytest.mark.parametrize("wait", ["recv", "fork"])
def test_new_connections_and_children_follow(host, wait):
    server, client = echo_and_client(host, wait, lambda server: switch(host, "off", server.pid))
    for _ in range(20):
        burst(client)
    assert fast_bytes(host, client) == 0
    assert len(switch(host, "on", server.pid)) == 1 + (wait == "fork")
    burst_until_fast(host, client)


@pytest.mark.root
def test_workers_that_have_had_no_connection(host):
    loaded = End(host, host.preload())
    server = nginx.serve(loaded, workers=2)
    wait_until(lambda: rsrs(host, "off", server.process.pid)[1].count(": off") == 3, "the workers")
    loaded.run(nginx.wrk_command(server, "small", connections=4, seconds=1))
    assert loaded.log().bytes_on("tcp") and not loaded.log().bytes_on("shm")


@pytest.mark.redis
def test_many_busy_connections(host):
    end = End(host, host.preload())
    server = redis.serve(end)

    def has_demoted_under_load():
        redis.cli(End(host), server, "del", "counter:__rand_int__")
        load = end.start(redis.benchmark_command(server, "-t", "incr", "-n", 200_000, "-P", 4))
        while load.running:
            for position in "off", "on":
                switch(host, position, server.process.pid)
        load.finish()
        counter = int(redis.cli(End(host), server, "get", "counter:__rand_int__"))
        assert 200_000 <= counter <= 200_200
        return metrics(host, server.process.pid).get("demotions switched-off", 0) > 0

    # A load is so short that it can end before any switch has met a fast connection.
    wait_until(has_demoted_under_load, "a demotion under load")


def test_direct_rsockets_cannot_move(rdma_host):
    staged = scene(rdma_host, "fast", RSRS_CONNECT="rdma-first")
    status, output = rsrs(rdma_host, "off", staged.pid)
    assert status == 3 and "2 direct rsockets cannot move" in output
    assert staged.row["path"] == "rdma"


def test_failures_are_reported_and_stop_nothing(host):
    plain, good = host.start(["sleep", 600]), scene(host, "fast")
    mute = scene(host, "fast", RSRS_STATS="off")
    status, output = rsrs(host, "off", f"{plain.pid},{mute.pid}", 2**31 - 1, good.pid)
    assert status == 1 and f"python3 {good.pid}: off, 2 of 2 connections moved to TCP" in output
    for words in "has not loaded the library", "has no switch", "there is no process":
        assert words in output
    assert "as it was" in rsrs(host, "off", good.pid)[1]
    for words in [], ["redis"], [0], ["--all", good.pid]:
        assert rsrs(host, "off", *words)[0] == 2


@pytest.mark.root
def test_only_its_user_and_root_may_switch_a_process(host):
    for file in host.library, tool(host), PROGRAMS / "scenes.py":
        shutil.copy(file, host.folder)
    command = [*as_user(60001), *PYTHON, "scenes.py", "fast", host.address]
    staged = scenes(host, host.start(command, {"LD_PRELOAD": host.folder / "librsrs.so"}))[0]
    refused = host.start([*as_user(60002), "./rsrs", "off", staged.pid])
    assert refused.wait() == 1 and "another user's" in refused.output
    assert staged.row["path"] == "shm"
    host.run([*as_user(60001), "./rsrs", "off", staged.pid])
    assert staged.row["reason"] == "switched-off"
    switch(host, "on", staged.pid)
    assert staged.row["path"] == "shm"


@pytest.mark.root
def test_all(host):
    fast = shlex.join([*PYTHON, str(PROGRAMS / "scenes.py"), "fast", host.address])
    script = f"""ip link set lo up; mkfifo ready; exec 3<>ready
        for _ in 1 2; do LD_PRELOAD={host.library} {fast} >&3 & read -r <&3; done
        for command in "off --all" stat "on --all" stat; do {tool(host)} $command --json; done"""
    off, while_off, on, while_on = map(
        json.loads, host.run([*CONTAINER, "bash", "-ec", script]).splitlines()
    )
    assert [finding["state"] for finding in off + on] == ["off", "off", "on", "on"]
    assert [row["path"] for row in while_off + while_on] == ["tcp"] * 4 + ["shm"] * 4
