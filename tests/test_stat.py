"""`rsrs stat`, and what publishing for it costs a program."""

import itertools
import json
import re
import shlex
import shutil
import signal
import socket

import pytest

from support.apps import nginx
from support.ends import End
from support.host import wait_until
from support.network import dropping_rdma
from support.programs import PROGRAMS
from support.promotion import SHM, TCP, Echo, Steady
from support.tool import CONTAINER, PYTHON, as_user, rsrs, scene, scenes, stage, stat, tool

HOSTILE_NAME = 'a\x1b[2J\n"\\\x9b\u202e'


def segments_made_by(host, pid):
    rows = [line.split() for line in host.read("/proc/sysvipc/shm").splitlines()[1:]]
    return [row for row in rows if row[4] == str(pid)]


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_both_ends_of_a_fast_connection(host, address):
    staged = scene(host, "fast", address=address)
    staged.assert_stat_equals_info()
    client, server = stat(host, staged.pid)
    assert (client["path"], client["reason"], client["process"]) == ("shm", None, "python3")
    assert (client["local"], client["peer"]) == (server["peer"], server["local"])
    assert re.fullmatch(rf"\[?{address}\]?:\d+", client["local"])
    assert client["shm_sent"] == server["shm_received"] > client["shm_received"] > 0
    assert [row for row in stat(host) if row["pid"] == staged.pid] == [client, server]


@pytest.mark.parametrize("connect", ["tcp-first", "rdma-first"])
def test_connection_on_rdma(request, rdma_host, connect):
    if connect == "tcp-first":
        request.getfixturevalue("roce")
    staged = scene(rdma_host, "fast", RSRS_TRANSPORTS="rdma", RSRS_CONNECT=connect)
    staged.assert_stat_equals_info()
    row = staged.row
    assert row["path"] == "rdma" and row["rdma_sent"] > 0
    assert row["peer"].startswith(f"{rdma_host.address}:")


def test_table_explains_its_codes_and_has_colour_only_on_a_terminal(host):
    staged = scene(host, "cold")
    _, plain = rsrs(host, "stat", staged.pid)
    heading, client, _, _, legend = plain.splitlines()
    assert heading.split() == ["Process", "PID", "Port", "Peer", "Path", "Fast", "Bytes", "Reason"]
    assert client.split()[4:] == ["tcp", "(0%)", "21", "not-busy"]
    heading, client, *_ = rsrs(host, "stat", "--wide", staged.pid)[1].splitlines()
    assert heading.split()[:6] == ["Process", "PID", "FD", "Local", "Peer", "Path"]
    assert client.split()[5:] == ["tcp", "(0%)", "21", "15/6", "0/0", "0/0", "0", "0", "not-busy"]
    assert legend == "not-busy: It has not made enough calls yet."
    on_terminal = ["script", "-qec", f"{tool(host)} stat {staged.pid}", "/dev/null"]
    colourful = {"TERM": "xterm", "NO_COLOR": "", "CLICOLOR": "1"}
    assert "\x1b[33mtcp" in host.run(on_terminal, colourful)
    assert "\x1b" not in host.run(on_terminal, colourful | {"NO_COLOR": "1"})


def test_prometheus(host):
    staged = scene(host, "fast")
    status, text = rsrs(host, "stat", "--prometheus", staged.pid)
    process = f'pid="{staged.pid}",process="python3"'
    assert status == 0 and f'rsrs_connections{{{process},path="shm",reason=""}} 2\n' in text
    row = staged.row
    labels = f'{process},fd="{row["fd"]}",local="{row["local"]}",peer="{row["peer"]}"'
    assert f'rsrs_sent_bytes_total{{{labels},path="shm"}} {row["shm_sent"]}\n' in text
    series = [line.rsplit(" ", 1)[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series)) == 1 + 2 * 8 + 11


def test_a_name_stays_text(host):
    staged = scene(host, "renamed", HOSTILE_NAME.encode().hex())
    assert staged.row["process"] == HOSTILE_NAME
    others = ["doctor", "doctor --json", "off", "on --json", "stat -s", "stat -sj", "stat --wide"]
    for command in [*others, "stat", "stat --json", "stat --prometheus"]:
        _, text = rsrs(host, *command.split(), staged.pid)
        assert "2J" in text
        assert all(line.isascii() and line.isprintable() for line in text.split("\n")), text
    sample = r'\w+\{(\w+="([^"\\]|\\[\\"n])*",?)+\} [\d.]+'
    assert all(re.fullmatch(f"#.*|{sample}", line) for line in text.splitlines()), text


def test_watch_follows_a_process_until_it_ends(host):
    staged = scene(host, "fast")
    watch = host.start([tool(host), "stat", "--watch", "-n", "0.01", "--json", staged.pid])
    watch.wait_until(lambda: watch.output.count("\n") >= 3, "three listings")
    assert json.loads(watch.output.splitlines()[2])[0] == staged.row
    staged.process.stop(signal.SIGKILL)
    assert watch.wait() == 1


def test_tables_fit_80_columns(host):
    name = b"\x01\x02\x03 long name".hex()
    staged = scene(host, "renamed", name)
    rsrs(host, "off", staged.pid)
    other = scene(host, "peer_demoted")
    for pid, options in itertools.product([staged.pid, other.pid], [[], ["--summary"]]):
        status, text = rsrs(host, "stat", pid, *options)
        assert status == 0 and max(map(len, text.splitlines())) <= 80, text


def test_the_recent_share_and_the_rates_are_those_of_the_moment(host):
    end = End(host, host.preload())
    server = Echo(end)
    client = Steady(end, server)
    client.wait_for(SHM)

    def shares():
        return [row["recent_fast_share"] or 0 for row in stat(host, client.process.pid)]

    wait_until(lambda: min(shares()) > 0.5, "a moment on shared memory")
    assert rsrs(host, "off", server.process.pid)[0] == 0
    client.wait_for(TCP)
    watch = host.start([tool(host), "stat", "-wjn", "0.1", client.process.pid])
    watch.wait_until(lambda: re.search(r'"sent_per_second":[1-9].*\n', watch.output), "a rate")
    [row] = json.loads(re.search(r'.*"sent_per_second":[1-9].*', watch.output)[0])
    assert row["shm_sent"] > 0 and row["recent_fast_share"] == 0
    host.start([tool(host), "stat", "--watch", client.process.pid]).wait_for_output("Bytes/s")


def test_an_idle_end_shows_that_its_peer_has_left(host):
    port = host.free_port()
    echo = host.serve(["socat", f"TCP-LISTEN:{port}", "PIPE"], port, host.preload().env)
    staged = scene(host, "client_of", port)
    assert staged.row["path"] == "shm"
    assert rsrs(host, "off", echo.pid)[0] == 0
    assert (staged.row["path"], staged.row["reason"]) == ("tcp", "peer-on-tcp")


def test_a_broken_fabric_is_named(roce, guests, promoting):
    with dropping_rdma(promoting.client.host):
        server = Echo(promoting.server)
        client = Steady(promoting.client, server)

        def reasons():
            return [row["reason"] for row in stat(promoting.server.host, server.process.pid)]

        wait_until(lambda: reasons() == ["rdma-unreachable"], "the dialler's verdict")
        client.finish()


def test_summary(host):
    staged = scene(host, "many", 20)
    groups = json.loads(rsrs(host, "stat", "--summary", "--json", staged.pid)[1])
    counted = sorted((group["connections"], group["path"], group["reason"]) for group in groups)
    assert counted == [(2, "shm", None), (40, "tcp", "not-busy")]
    [cold] = [group for group in groups if group["path"] == "tcp"]
    assert cold["tcp_sent"] == cold["tcp_received"] == 20 * 7
    assert f":{cold['port']}" in stat(host, staged.pid)[0]["peer"]
    assert re.search(r" 40 +tcp +\(0%\) +280 +not-busy", rsrs(host, "stat", "-s", staged.pid)[1])


@pytest.mark.root
def test_summary_of_a_crowded_host(host, full):
    """It prints the time that docs/tool.md gives. Each pair is two connections."""
    processes, pairs = (5, 5000) if full else (2, 500)
    crowd = f"{shlex.join(PYTHON)} {PROGRAMS / 'scenes.py'} many {host.address} {pairs}"
    script = f"""ip link set lo up; mkfifo ready; exec 3<>ready
        for _ in $(seq {processes}); do LD_PRELOAD={host.library} {crowd} >&3 & read -r <&3; done
        for _ in 1 2 3; do time {tool(host)} stat --summary --json; done"""
    output = host.run([*CONTAINER, "bash", "-ec", script])
    print(re.findall(r"real.*", output))
    groups = json.loads(output.splitlines()[0])
    assert sum(group["connections"] for group in groups) == processes * (2 * pairs + 2)


def test_bad_requests(host):
    plain = host.start(["sleep", 600])
    message = f"rsrs: error: process {plain.pid} has not loaded the library\n"
    assert rsrs(host, "stat", plain.pid) == (1, message)
    assert rsrs(host, "stat", 2**31 - 1) == (1, f"rsrs: error: there is no process {2**31 - 1}\n")
    for words in ["abc"], [0], ["--json", "--prometheus"], ["--watch", "-n", "nan"]:
        assert rsrs(host, "stat", *words)[0] == 2


def test_reused_numbers_and_records(host):
    staged = scene(host, "renumbered")
    staged.assert_stat_equals_info()
    rows = stat(host, staged.pid)
    assert sorted(row["path"] for row in rows) == ["shm", "shm", "tcp", "tcp"]
    assert [row["shm_sent"] for row in rows if row["path"] == "tcp"] == [0, 0]


def test_parent_and_child_have_counts_of_their_own(host):
    first, second = scenes(host, stage(host, "child_takes_over"), 2)
    assert first.info["shm_sent"] != second.info["shm_sent"]
    for staged in first, second:
        assert [row["path"] for row in stat(host, staged.pid)] == ["shm", "shm"]
        staged.assert_stat_equals_info()


def test_idle_child_makes_no_segment_and_is_listed_all_the_same(host):
    staged = scene(host, "idle_child")
    child = int(host.read(f"/proc/{staged.pid}/task/{staged.pid}/children"))
    wait_until(lambda: "SYSV" not in host.read(f"/proc/{child}/maps"), "the child's start")
    assert not segments_made_by(host, child)
    reasons = [row["reason"] for row in stat(host) if row["pid"] == child]
    assert reasons == ["shared-after-fork"] * 2


def test_more_connections_than_one_segment_holds(host):
    staged = scene(host, "many", 400)
    rows = stat(host, staged.pid)
    assert sum(row["tcp_sent"] + row["tcp_received"] == 7 for row in rows) == 800
    assert staged.row["path"] == "shm" and len(segments_made_by(host, staged.pid)) == 2


def test_a_crash_leaves_nothing(host):
    staged = scene(host, "fast")
    assert len(segments_made_by(host, staged.pid)) == 1
    staged.process.stop(signal.SIGKILL)
    assert not segments_made_by(host, staged.pid)
    assert staged.pid not in [row["pid"] for row in stat(host)]


@pytest.mark.root
def test_segment_of_a_process_killed_while_making_it_goes_with_the_next(host):
    client = f"env LD_PRELOAD={host.library} socat -u /dev/null TCP:127.0.0.1:{host.free_port()}"
    count = "echo segments=$(tail -n +2 /proc/sysvipc/shm | wc -l)"
    killed = f"strace -o /dev/null -e inject=shmat:error=EINTR:signal=KILL {client}"
    script = f"{killed}; {count}; {client}; {count}"
    assert re.findall(r"segments=(\d)", host.run(["unshare", "-i", "sh", "-c", script])) == [
        "1",
        "0",
    ]


@pytest.mark.root
def test_half_of_the_systems_segments_stay_free(host):
    limited = ["unshare", "-i", "sh", "-c", 'echo 2 >/proc/sys/kernel/shmmni; exec "$@"', "sh"]
    staged = scene(host, "many", 400, prefix=limited)
    assert host.read(f"/proc/{staged.pid}/maps").count("/SYSV") == 1
    assert staged.info["path"] == "shm" and staged.row["path"] == "unknown"


@pytest.mark.parametrize("call", ["shmget", "shmat", "shmctl"])
def test_a_refused_segment_is_harmless(host, call):
    refuse = ["strace", "--seccomp-bpf", "-fo", "trace", "-e", call, f"-einject={call}:error=EPERM"]
    staged = scene(host, "fast", prefix=refuse)
    assert staged.info["path"] == "shm"
    assert (staged.row["path"], staged.row["reason"]) == ("unknown", "no-statistics")
    assert not segments_made_by(host, staged.pid)


@pytest.mark.parametrize("offset", [0, 8, 32])
def test_nonsense_in_a_segment(host, offset):
    staged = scene(host, "scribbled", offset)
    for options in [], ["--prometheus"], ["--json"]:
        status, text = rsrs(host, "stat", staged.pid, *options)
        assert status == 0 and ("and this tool reads version 2" in text) == (offset == 8), text
    assert 2 <= len(json.loads(text.splitlines()[0])) <= 3


def test_the_program_keeps_every_descriptor(host):
    command = [*PYTHON, PROGRAMS / "scenes.py", "descriptors", host.address]
    assert host.run(command, {"LD_PRELOAD": host.library}) == host.run(command)


def test_no_system_call_for_a_start_or_for_a_connection(host):
    def calls(stats, *command):
        env = ["-E", f"LD_PRELOAD={host.library}", "-E", f"RSRS_STATS={stats}"]
        host.run(["strace", "-o", "trace", *env, *command])
        return re.findall(r"^\w+", host.read("trace"), re.MULTILINE)

    assert calls("on", "true") == calls("off", "true")
    churn = """if True:
        import os, socket
        listener = socket.create_server(("127.0.0.1", 0))
        os.getppid()
        for _ in range(600):
            with socket.socket() as client:
                client.connect(listener.getsockname())
                listener.accept()[0].close()
        os.getppid()
    """
    on, off = (" ".join(calls(stats, *PYTHON, "-c", churn)) for stats in ("on", "off"))
    assert "shmget" in on and on.split("getppid")[1] == off.split("getppid")[1]


def test_a_cold_connection_takes_less_than_512_bytes(host):
    def resident(count, env):
        command = [PYTHON[0], "-S", PROGRAMS / "scenes.py", "many", host.address, count]
        status = host.read(f"/proc/{scenes(host, host.start(command, env))[0].pid}/smaps")
        library_like = re.findall(
            r"rw-[ps] \S+ \S+ \d+ +(|/SYSV.*)\n(?:.*\n){3}Rss: +(\d+)", status
        )
        return 1024 * sum(int(size) for _, size in library_like)

    # Python's objects come from malloc's heap, which is left out.
    env = {"LD_PRELOAD": host.library, "PYTHONMALLOC": "malloc"}
    each = (resident(1600, env) - resident(100, env)) / 3000
    print(f"{each:.0f} bytes")
    assert 32 < each < 512


@pytest.mark.root
def test_a_user_sees_only_their_own_and_root_sees_all(host):
    for file in host.library, tool(host), PROGRAMS / "scenes.py":
        shutil.copy(file, host.folder)
    command = [*as_user(60001), *PYTHON, "scenes.py", "fast", host.address]
    staged = scenes(host, host.start(command, {"LD_PRELOAD": host.folder / "librsrs.so"}))[0]
    own = stat(host, command=[*as_user(60001), "./rsrs"])
    assert [(row["pid"], row["path"]) for row in own] == [(staged.pid, "shm")] * 2
    assert stat(host, staged.pid) == own
    assert stat(host, command=[*as_user(60002), "./rsrs"]) == []
    refused = host.start([*as_user(60002), "./rsrs", "stat", staged.pid])
    assert refused.wait() == 1 and "another user's" in refused.output


def test_a_user_who_may_not_trace(guest):
    scope = "/proc/sys/kernel/yama/ptrace_scope"
    script = f"""set -e
        cp {guest.library} {tool(guest)} {PROGRAMS / "scenes.py"} .
        before=$(cat {scope}); trap "echo $before >{scope}" EXIT; echo 1 >{scope}
        user="setpriv --reuid=60001 --regid=60001 --clear-groups"
        mkfifo ready
        LD_PRELOAD=$PWD/librsrs.so $user {" ".join(PYTHON)} scenes.py fast 127.0.0.1 >ready &
        read -r <ready
        $user head -c 0 /proc/$!/mem 2>&1 | grep -q denied
        $user ./rsrs stat --json $!
        kill $!
    """
    assert [row["path"] for row in json.loads(guest.run(["bash", "-c", script]))] == ["shm"] * 2


@pytest.mark.root
def test_root_sees_into_a_container(host):
    container = [
        "unshare",
        "-inpf",
        "--kill-child",
        "sh",
        "-c",
        'ip link set lo up; exec "$@"',
        "sh",
    ]
    outer = scene(host, "fast", prefix=container).process.pid
    inner = int(host.read(f"/proc/{outer}/task/{outer}/children"))
    assert [row["path"] for row in stat(host, inner)] == ["shm"] * 2


@pytest.mark.root
def test_containers_that_share_only_their_network_use_shared_memory(host):
    port, container = host.free_port(), ["unshare", "-ipf", "--kill-child"]
    echo = ["socat", f"TCP-LISTEN:{port},bind={host.address}", "PIPE"]
    host.serve([*container, *echo], port, host.preload().env)
    assert scene(host, "client_of", port, prefix=container).info["path"] == "shm"


@pytest.mark.root
def test_root_sees_the_workers_of_nginx(host):
    loaded = End(host, host.preload())
    server = nginx.serve(loaded, workers=2)
    loaded.start(nginx.wrk_command(server, "small", connections=4, seconds=600))

    def served():
        rows = [row for row in stat(host) if row["local"].endswith(f":{server.port}")]
        return rows if [row["shm_sent"] > 0 for row in rows] == [True] * 4 else []

    wait_until(served, "four connections on shared memory")
    assert all(row["process"] == "nginx" and row["pid"] != server.process.pid for row in served())
    with socket.create_connection((host.address, server.port)) as plain:
        peer = "{}:{}".format(*plain.getsockname())
        wait_until(lambda: any(row["peer"] == peer for row in stat(host)), "the plain client")
        assert [row["reason"] for row in stat(host) if row["peer"] == peer] == ["not-busy"]
