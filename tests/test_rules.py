"""RSRS_ONLY and RSRS_EXCEPT."""

import pytest

from support.apps import redis
from support.ends import End
from support.tool import scene, stat

CASES = [
    ("{port}", "", True),
    ("1-{port}", "", True),
    ("1,2,python3", "", True),
    ("127.0.0.0/8", "10.0.0.0/8, 1-1023", True),
    # Every port that the client could have, but not the server's.
    ("", "32768-65535", True),
    ("32768-65535", "", False),
    ("python", "", False),
    ("::1,192.0.2.0/24", "", False),
    ("", "{port}", False),
    ("", "PYTHON3", False),
    ("python3", "127.0.0.1", False),
    ("127.0.0.1:{port}", "[::1]:{port}; localhost:1-1023", True),
    ("22 localhost:{port}", "", True),
    ("localhost", "program:db1", True),
    ("127.0.0.2:{port}", "", False),
    ("", "22;localhost", False),
    ("", "127.0.0.1:1024-{port}", False),
]


@pytest.mark.parametrize(("only", "but", "is_allowed"), CASES)
def test_both_ends_decide_alike(host, only, but, is_allowed):
    port = host.free_port()
    rules = {"RSRS_ONLY": only.format(port=port), "RSRS_EXCEPT": but.format(port=port)}
    rows = stat(host, scene(host, "busy", port, **rules).pid)
    expected = (True, None) if is_allowed else (False, "excluded")
    assert [(row["shm_sent"] > 0, row["reason"]) for row in rows] == [expected] * 2


def test_ipv6_subnet(host):
    assert scene(host, "busy", address="::1", RSRS_ONLY="::/64").row["path"] == "shm"
    assert scene(host, "busy", address="::1", RSRS_EXCEPT="::/64").row["reason"] == "excluded"


def test_a_bad_rule_is_reported_and_widens_nothing(host):
    staged = scene(host, "busy", RSRS_ONLY="127.0.0.0/33")
    assert 'ignoring "127.0.0.0/33" in RSRS_ONLY' in staged.process.output
    assert staged.row["reason"] == "excluded"


@pytest.mark.parametrize("name", ["RSRS_ONLY", "RSRS_EXCEPT"])
def test_a_bare_name_is_reported_with_both_readings(host, name):
    staged = scene(host, "busy", **{name: "db1"})
    assert "program:db1" in staged.process.output and "host:db1" in staged.process.output
    assert staged.row["reason"] == "excluded"


@pytest.mark.root
def test_a_host_is_found_in_the_hosts_file(host):
    port, hosts = host.free_port(), host.write("hosts", "127.0.0.1 db1\n")
    script = f'mount --bind {hosts} /etc/hosts; RSRS_ONLY=db1:{port} exec "$@"'
    staged = scene(host, "busy", port, prefix=["unshare", "-m", "sh", "-c", script, "sh"])
    assert staged.row["path"] == "shm" and "warn" not in staged.process.output


def test_an_excluded_socket_stays_out_of_fork_mode(host):
    staged = scene(host, "unused", RSRS_CONNECT="upstream-fork", RSRS_EXCEPT="127.0.0.1")
    assert staged.row["reason"] == "excluded"


@pytest.mark.redis
def test_one_environment_for_a_server_and_two_clients(host):
    def end():
        return End(host, host.preload(RSRS_ONLY="redis-server,redis-benchmark"))

    server, named, other = redis.serve(end()), end(), end()
    redis.get(named, server, 2000, "-c", 1)
    named.log().assert_carried("shm")
    redis.cli(other, server, "-r", 500, "ping")
    assert other.log().reasons == {"excluded"}


@pytest.mark.parametrize(("but", "path"), [("1-1023", "rdma"), ("{address}", "tcp")])
def test_direct_rsockets(rdma_host, but, path):
    rules = but.format(address=rdma_host.address)
    staged = scene(rdma_host, "cold", RSRS_CONNECT="rdma-first", RSRS_EXCEPT=rules)
    assert staged.row["path"] == path
    port = int(staged.row["peer"].rsplit(":")[-1])
    assert rdma_host.agent.listens_on_rdma(port) == (path == "rdma")
