"""Unmodified servers and clients with no settings, with the library on both ends or on one."""

import filecmp
import getpass
import os
import random
import signal
import sys
from pathlib import Path

import pytest

from support import programs
from support.apps import iperf3, nginx, postgres, redis, sockperf
from support.ends import End, Ends

MIB = 1 << 20
# Of all bytes. The rest comes before promotion, or while a fork's child holds the socket.
SHARE = 0.5
PRELOADED = ["both", "server", "client"]


@pytest.fixture(params=[*PRELOADED, "beside-a-job"])
def ends(request, host):
    if request.param in PRELOADED:
        return Ends.on(host, host, request.param)
    host.start(["sha256sum", "/dev/zero"])
    return Ends.on(host, host, "both")


def random_file(host, size):
    path = host.folder / "random"
    path.write_bytes(random.Random(size).randbytes(size))
    path.chmod(0o644)
    return path


@pytest.mark.parametrize("options", [[], ["--reverse", "-P", 3]], ids=["upload", "downloads"])
def test_iperf3(ends, options):
    result = iperf3.run(ends.client, iperf3.serve(ends.server), "--bytes", "4G", *options)
    # iperf3 stops counting when the sender is done, with some bytes still in flight.
    assert result.operations > 33
    ends.assert_local_path(SHARE)


def test_sockperf(ends):
    server = sockperf.serve(ends.server)
    result = sockperf.ping_pong(ends.client, server, 1, "--data-integrity", rate=500_000)
    assert result.operations > 0
    server.process.stop(signal.SIGINT)
    ends.assert_local_path(SHARE)


def test_redis_saves_in_the_background_under_load(ends, host):
    server, control = redis.serve(ends.server), End(host)
    clients, requests = 8, 40000
    load = ends.client.start(
        redis.benchmark_command(server, "-c", clients, "-n", requests, "incr", "counter")
    )
    load.wait_until(lambda: int(redis.cli(control, server, "get", "counter") or 0) > 4000, "load")
    saves = 0
    while saves == 0 or (load.running and saves < 3):
        assert redis.cli(control, server, "bgsave") == "Background saving started"
        saves += 1
        server.process.wait_until(
            lambda done=saves: server.process.output.count("terminated with success") == done,
            "the end of the save",
        )
    load.finish()
    assert redis.cli(ends.client, server, "get", "counter") == str(requests)
    assert server.process.stop() == 0
    assert "RDB looks OK" in host.run(["redis-check-rdb", "dump.rdb"])
    ends.assert_local_path(SHARE)


def test_redis_with_a_fixed_spin_leaves_little_on_tcp(host):
    ends = Ends.on(host, host, "both", RSRS_SPIN_US=100_000)
    server = redis.serve(ends.server)
    redis.get(ends.client, server, 10000, "-c", 1)
    assert server.process.stop() == 0
    ends.assert_carried("shm", share=0.5)


def test_haproxy_before_redis(ends, host):
    back, port = redis.serve(ends.server), host.free_port()
    config = f"""
        global
            maxconn 400
        listen redis
            timeout connect 10s
            timeout client 60s
            timeout server 60s
            bind {host.address}:{port}
            server redis {host.address}:{back.port}
    """
    file = host.write("haproxy.cfg", config.rstrip() + "\n")
    proxy = ends.server.serve(["haproxy", "-db", "-f", file], port)
    ends.client.run(redis.benchmark_command(proxy, "-c", 8, "-n", 40000, "incr", "counter"))
    assert redis.cli(End(host), back, "get", "counter") == "40000"
    if ends.client.preload and ends.server.preload:
        ends.assert_carried("shm", SHARE)
    else:
        ends.client.log().assert_only_tcp()


def test_memcached_with_four_threads(ends, host):
    port = host.free_port()
    options = ["-l", host.address, "-p", port, "-t", 4, "-u", getpass.getuser()]
    server = ends.server.serve(["memcached", *options], port)
    client = [sys.executable, programs.PROGRAMS / "memcached_client.py", host.address, port]
    assert ends.client.run([*client, 8, 500]) == "verified\n"
    ends.assert_local_path(SHARE)
    assert server.process.stop() == 0


def test_nginx_sends_files(ends, host):
    sent, server = random_file(host, 300_001), nginx.serve(ends.server, workers=2)
    # curl fetches them all over one connection.
    ends.client.run(nginx.curl_command(nginx.url(server, "random?[1-300]"), "-o", "copy-#1"))
    for number in range(1, 301):
        assert filecmp.cmp(sent, host.folder / f"copy-{number}", shallow=False)
    assert server.process.stop(signal.SIGQUIT) == 0
    ends.assert_local_path(SHARE)


def test_nginx_reloads_under_load(ends, host):
    random_file(host, 20_001)
    server, connections = nginx.serve(ends.server, workers=2), 16
    master = server.process
    load = ends.client.start(nginx.wrk_command(server, "random", connections, seconds=600))

    def wait_for_traffic():
        def segments():
            sockets = host.run(["ss", "-Hti", "state", "established", f"sport = {server.port}"])
            return [line for line in sockets.splitlines() if "data_segs_in:" in line]

        load.wait_until(lambda: len(segments()) >= connections, "requests on each connection")

    wait_for_traffic()
    master.signal(signal.SIGHUP)
    master.wait_until(lambda: master.output.count("exited with code 0") == 2, "old workers' exit")
    wait_for_traffic()
    nginx.wrk_result(ends.client.run(nginx.wrk_command(server, "random", connections, seconds=1)))
    assert load.stop(signal.SIGINT) == 0
    # An old worker closes its idle connections, which wrk counts as errors on the bare kernel too.
    nginx.wrk_result(load.output, lost_connections=2 * connections)
    assert master.stop(signal.SIGQUIT) == 0
    assert "[alert]" not in master.output and "[crit]" not in master.output
    ends.assert_local_path(SHARE)


def echo_through_socat(ends, host, program, size):
    sent, port = random_file(host, size), host.free_port()
    listen = f"TCP-LISTEN:{port},bind={host.address},fork"
    ends.server.serve(["socat", "-b", 4096, "-t", 100, listen, program], port)
    for copy in ("first", "second"):
        files = f"OPEN:{sent}!!CREATE:{copy}"
        ends.client.run(["socat", "-b", 4096, "-t", 100, files, f"TCP:{host.address}:{port}"])
        assert filecmp.cmp(sent, host.folder / copy, shallow=False)


def test_socat_forks_and_runs_cat(ends, host):
    echo_through_socat(ends, host, "EXEC:cat", 32 * MIB)
    # The client outruns cat, and is not held back while it has replies to read. So the kernel
    # keeps a backlog, and carries a share of the bytes that varies.
    ends.assert_local_path()


def test_socat_hands_the_socket_to_cat(ends, host):
    echo_through_socat(ends, host, "EXEC:cat,nofork", 8 * MIB)
    ends.assert_only_tcp()


def test_postgresql(ends):
    server = postgres.serve(ends.server)
    assert postgres.pgbench(ends.client, server, "-c", 4, "-j", 2, "-t", 1500).operations == 6000
    books = """select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts),
        sum(delta) = (select sum(bbalance) from pgbench_branches) from pgbench_history"""
    assert postgres.query(ends.client, server, books) == "6000|t|t"
    rows = postgres.query(ends.client, server, "select aid from pgbench_accounts order by aid")
    assert rows.split() == [str(number) for number in range(1, 100_001)]
    assert server.process.stop() == 0
    ends.assert_local_path(SHARE)


@pytest.mark.parametrize(
    "program",
    [programs.ASYNCIO_ECHO, programs.NODE_ECHO, programs.JAVA_ECHO],
    ids=["asyncio", "node", "java"],
)
def test_echo_in_a_runtime(ends, program):
    programs.check_echo(ends, program, program)
    ends.assert_local_path(SHARE)


def test_openssh_copies_a_file_there_and_back(ends, host):
    sent, port, folder = random_file(host, 16 * MIB), host.free_port(), host.folder
    for key in ("host_key", "user_key"):
        host.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # Its service would have made this.
    server_config = f"""
        ListenAddress {host.address}:{port}
        HostKey {folder}/host_key
        AuthorizedKeysFile {folder}/user_key.pub
        AuthenticationMethods publickey
        PidFile none
        StrictModes no
        Subsystem sftp internal-sftp
    """
    client_config = f"""
        Port {port}
        BatchMode yes
        IdentityAgent none
        IdentityFile {folder}/user_key
        UserKnownHostsFile {folder}/known_hosts
    """
    host.write("known_hosts", f"[{host.address}]:{port} {host.read('host_key.pub')}")
    sshd = ["/usr/sbin/sshd", "-D", "-e", "-f", host.write("sshd_config", server_config)]
    server = ends.server.serve(sshd, port)
    scp = ["scp", "-F", host.write("ssh_config", client_config)]
    ends.client.run([*scp, sent, f"{host.address}:{folder}/there"])
    ends.client.run([*scp, f"{host.address}:{folder}/there", "back"])
    assert filecmp.cmp(sent, folder / "back", shallow=False)
    assert server.process.stop() == 0
    # With the library on both ends either path is right: sshd keeps the socket in two processes.
    if not (ends.server.preload and ends.client.preload):
        ends.assert_only_tcp()
