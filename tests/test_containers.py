"""Connections between containers, and through a sidecar."""

import re
import signal
import socket

import pytest

from support.containers import Site, address, bridge, published_port, veth
from support.host import wait_until
from support.suites import Suite
from support.tool import as_user, stat

pytestmark = pytest.mark.root
FAMILIES = pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
WORK = pytest.mark.parametrize("work", ["requests", "download"])
SERVER = address(1, 2, False)


@pytest.fixture
def site(host):
    return Site(host)


def talk(site, networks, work="requests", **settings):
    """The logs of a client and its server, which have both ended well."""
    server = site.serve(networks[1], work, SERVER, **settings)
    return site.ask(networks[0], work, SERVER, **settings).finish(), server.finish()


@FAMILIES
@WORK
@pytest.mark.parametrize("layout", [veth, bridge, published_port])
def test_bytes_leave_tcp(site, layout, work, ipv6):
    near, far = layout(site.host)
    at = address(1, 2, ipv6)
    server = site.serve(far, work, at)
    dialled = (address(2, 1, ipv6), 8080) if layout is published_port else (at, 7000)
    for end in site.ask(near, work, *dialled), server:
        end.finish().assert_carried("shm", 0.9)
    assert site.files() == []


def start_haproxy(site, network, own, server, **settings):
    timeouts = "".join(f" timeout {what} 100s\n" for what in ("connect", "client", "server"))
    listen = f"listen sidecar\n bind {own}:15001\n server s {server}:7000\n"
    site.host.write("haproxy.cfg", f"global\n maxconn 9\ndefaults\n mode tcp\n{timeouts}{listen}")
    proxy = site.start(network, ["haproxy", "-db", "-f", "haproxy.cfg"], isolated=False, **settings)
    proxy.process.wait_until(lambda: network.run("ss -Hltn sport = 15001"), "its listener")
    return proxy


@FAMILIES
@WORK
def test_redirect_to_a_sidecar_needs_no_folder(site, work, ipv6):
    pod, own = veth(site.host)[1], "::1" if ipv6 else "127.0.0.1"
    pod.run("""nft 'table inet nat { chain out { type nat hook output priority -100
        tcp dport 80 redirect to :15001; }; }'""")
    alone = {"RSRS_RENDEZVOUS_DIR": "off"}
    server = site.serve(pod, work, own, isolated=False, **alone)
    start_haproxy(site, pod, own, own, **alone)
    for end in site.ask(pod, work, address(9, 9, ipv6), 80, isolated=False, **alone), server:
        end.finish().assert_carried("shm", 0.9)


def test_a_proxy_without_the_library_is_never_skipped(site):
    near, far = published_port(site.host)
    near.run("""nft 'table inet nat { chain out { type nat hook output priority -100
        tcp dport 80 redirect to :15001; }; }'""")
    server = site.serve(far, "requests", SERVER)
    start_haproxy(site, near, "127.0.0.1", SERVER, LD_PRELOAD="")
    for end in site.ask(near, "requests", SERVER, 80), server:
        end.finish().assert_only_tcp()
    assert site.files() == []


def test_pairs_with_the_same_addresses_and_ports_are_not_confused(site):
    """They connect at about the same moment, and so sometimes share a name in the folder."""
    pairs = {key: veth(site.host) for key in ("one", "other")}
    ends = [site.serve(far, "requests", SERVER, key) for key, (_, far) in pairs.items()]
    for key, (near, _) in pairs.items():
        ends.append(site.ask(near, "requests", SERVER, 7000, key, 7001))
    for end in ends:
        end.finish().assert_carried("shm")


@pytest.mark.parametrize("work", ["killed", "killed-with-input"])
def test_a_killed_container_looks_as_on_tcp(site, work):
    def ending(**settings):
        near, far = veth(site.host)
        site.serve(far, work, SERVER, **settings)
        client = site.ask(near, work, SERVER, **settings)
        return client.finish(), client.process.output

    (_, on_tcp), (log, on_lane) = ending(LD_PRELOAD=""), ending()
    log.assert_carried("shm", 0.9)
    assert on_lane == on_tcp == ("end: b''\n" if work == "killed" else "end: reset\n")
    assert site.files() == []


def test_a_later_firewall_rule_stops_the_connection(site):
    near, far = veth(site.host)
    site.serve(far, "endless", SERVER)
    client = site.ask(near, "endless", SERVER)
    client.process.wait_until(lambda: "shm" in client.preload.log().paths, "a lane")
    far.run("""nft 'table inet f { chain in { type filter hook input priority 0
        meta l4proto tcp reject with tcp reset; }; }'""")
    assert client.process.wait() == 1 and "ConnectionResetError" in client.process.output


def test_a_stranger_gets_a_few_guesses_and_nothing_else(site):
    near, far = veth(site.host)
    stranger = site.stranger("guess")
    server = site.serve(far, "endless", SERVER)
    site.ask(near, "endless", SERVER, LD_PRELOAD="")
    server.process.wait_until(lambda: "too-many-guesses" in server.preload.log().reasons, "a ban")
    server.preload.log().assert_only_tcp()
    lines = stranger.output.splitlines()
    # Each one beyond the first eight has come after a pause that doubles.
    assert 8 <= lines.count("message 65") <= 15 and "file" not in lines
    assert all(re.fullmatch(r"name rsrs\d+-\w{6}", it) for it in lines if it.startswith("name"))


def test_a_stranger_cannot_relay_the_proof(site):
    near, far = veth(site.host)
    stranger = site.stranger("relay")
    site.serve(far, "endless", SERVER)
    # The client comes to the folder when the server has been waiting there for a while.
    client = site.ask(near, "endless", SERVER, RSRS_PROMOTE_AFTER=3000)
    assert "message 65" in stranger.finish() and "file" not in stranger.output
    client.process.wait_until(lambda: "shm" in client.preload.log().paths, "a later lane")


def test_a_silent_stranger_holds_nobody_up(site):
    stranger = site.stranger("silent")
    near, far = veth(site.host)
    server = site.serve(far, "requests", SERVER)
    site.ask(near, "requests", SERVER, LD_PRELOAD="").finish()
    server.finish()
    assert "name" in stranger.output and site.files() == []


def test_what_a_killed_process_has_left_is_cleared_away(site):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as dead:
        dead.bind(str(site.folder / "rsrs1-abcdef"))
    (site.folder / "rsrs1-abcdef").chmod(0o666)
    (site.folder / "notes").touch()
    near, far = veth(site.host)
    server = site.serve(far, "few", SERVER, isolated=False)
    site.ask(near, "few", SERVER, LD_PRELOAD="")
    server.process.wait_for_output("done")
    server.process.stop(signal.SIGKILL)
    assert len(site.files()) == 2 and "rsrs1-abcdef" not in site.files()
    talk(site, veth(site.host))[0].assert_carried("shm", 0.9)
    assert site.files() == ["notes"]


@pytest.mark.parametrize("options", ["ro", "nr_inodes=1", "mode=755"])
def test_an_unusable_folder_costs_only_the_fast_path(site, options):
    mount = f'mount -t tmpfs -o {options} none {site.folder} && exec "$@"'
    near, far = veth(site.host)
    near.prefix = far.prefix = ["unshare", "-m", "sh", "-c", mount, "sh"]
    for log in talk(site, (near, far)):
        log.assert_only_tcp()
        assert log.closed[-1].reason == "folder-unusable"


def test_a_missing_folder_is_not_made(site):
    site.folder.rmdir()
    for log in talk(site, veth(site.host)):
        assert log.closed[-1].reason == "peer-not-local"
    assert not site.folder.exists()


def test_an_end_that_cannot_probe_says_so(site):
    near, far = veth(site.host)
    server = site.serve(far, "corked", SERVER)
    site.ask(near, "corked", SERVER).finish().assert_only_tcp()
    assert server.finish().closed[-1].reason == "no-proof"


def test_the_default_folder_is_in_run(site):
    mount = (
        f'mount -t tmpfs none /run; mkdir /run/rsrs; mount -B {site.folder} /run/rsrs; exec "$@"'
    )
    near, far = veth(site.host)
    near.prefix = far.prefix = ["unshare", "-m", "sh", "-ec", mount, "sh"]
    talk(site, (near, far), RSRS_RENDEZVOUS_DIR="")[0].assert_carried("shm", 0.9)


def test_stat_names_each_container(site):
    near, far = veth(site.host)
    site.serve(far, "endless", SERVER)
    site.ask(near, "endless", SERVER)

    def rows():
        ends = [row for row in stat(site.host) if f"{SERVER}:7000" in (row["local"], row["peer"])]
        return [row for row in ends if row["path"] == "shm"]

    wait_until(lambda: len(rows()) == 2, "both ends")
    inodes = [network.run("stat -Lc %i /proc/self/ns/net").strip() for network in (near, far)]
    containers = {row["container"] for row in rows()}
    # A machine that is itself a container has one id for all.
    assert containers == {f"net:{it}" for it in inodes} or re.fullmatch(r"\w{12}", *containers)
    assert "Container" in site.host.run(["./rsrs", "stat"])


def test_the_doctor_moves_bytes_through_the_folder(site):
    def verdict():
        command = [*as_user(60001), "./rsrs", "doctor"]
        output = site.host.run(command, {"RSRS_RENDEZVOUS_DIR": site.folder})
        return re.search(r"^(\w+) +containers +(.*)", output, re.MULTILINE).groups()

    found, words = verdict()
    assert found == "ok" and "carried and verified" in words and site.files() == []
    site.folder.chmod(0o755)
    found, words = verdict()
    assert found == "problem" and "folder-unusable" in words
    site.folder.rmdir()
    assert verdict()[0] == "problem" and not site.folder.exists()


def between_namespaces(site, **settings):
    near, far = veth(site.host)
    # The cases count on loopback's buffers, which follow the MTU.
    near.run("ip link set server mtu 65535")
    far.run("ip link set eth0 mtu 65535")
    env = site.host.preload(RSRS_RENDEZVOUS_DIR=site.folder, **settings).env
    network = f"/proc/{far.pid}/ns/net"
    return near, env | {"TEST_PATH": "shm", "TEST_ADDRESS": SERVER, "TEST_SERVER_NETWORK": network}


NEED_ONE_NAMESPACE = {
    # They bind a client's socket to the server's address.
    "connected_socket_refuses_set_up_calls",
    "port_without_a_listener_refuses",
    "unconnected_sockets_refuse_data_calls",
    # They expect a first lane beside a holder outside our hooks, who could see a probe.
    "living_program_without_the_library_leaves_only_receiving_fast",
    "adopter_sends_on_tcp_until_the_sender_closes",
}


def test_the_differential_suite(site, full):
    suite, (near, env) = Suite("differential"), between_namespaces(site)
    cases = [it for it in suite.cases + suite.tagged("lane") if it not in NEED_ONE_NAMESPACE]
    cases = cases if full else suite.share(cases, one_in=4)
    started = [site.host.start([*near.enter, suite.binary, *cases[it::4]], env) for it in range(4)]
    statuses = [process.wait(timeout=900) for process in started]
    lines = [line for process in started for line in process.output.splitlines()]
    assert not any(statuses), "\n".join(line for line in lines if not line.startswith("ok "))


def test_generated_sequences(site, full):
    near, env = between_namespaces(site, RSRS_PROMOTE_AFTER=0, RSRS_LOG="warn")
    count = 5000 if full else 500
    command = [*near.enter, Suite("sequences").binary, "--role", "seeds", 500_000, count]
    output = site.host.run(command, env, timeout=1800)
    assert f"{count} sequences" in output and re.search(r"fast path: [1-9]", output)
