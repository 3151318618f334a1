"""`rsrs doctor` finds each fault, and its advice cures it."""

import json
import re
import shlex
import shutil

import pytest

from support.apps import redis
from support.ends import End
from support.tool import rsrs, scene, tool


def problems(output):
    """The topic, the finding and the fix of each."""
    found = re.findall(r"^problem +(\S+) +(.*)\n +fix: (.+)", output, re.MULTILINE)
    assert len(found) == int(re.search(r"(\d+) problems?\.\n$", output)[1]), output
    return found


def in_shell(host, script, *wrapper):
    process = host.start([*wrapper, "bash", "-c", script], {"RSRS": tool(host)})
    return process.wait(), process.output


def test_shared_memory_works(host):
    status, output = rsrs(host, "doctor", "localhost")
    assert status == 0 and "Working: shm" in output and "is this host" in output, output
    assert re.search(r"^ok +transfer +shared memory: \d+ KiB carried and verified", output, re.M)


def test_no_path_is_a_failure(host):
    status, output = rsrs(host, "doctor", env={"RSRS_TRANSPORTS": "none"})
    assert status == 1 and "No fast path works" in output and "unset RSRS_TRANSPORTS" in output


@pytest.mark.parametrize(("name", "topic"), [("absent.so", "library"), ("empty.so", "transfer")])
def test_bad_library(host, name, topic):
    host.write("empty.so", "")
    status, output = rsrs(host, "doctor", "--library", name)
    assert status == 1 and topic in [topic for topic, _, _ in problems(output)], output


def test_the_transfer_is_real(host):
    refuse = "strace --seccomp-bpf -fo trace -e memfd_create -e inject=memfd_create:error=EPERM"
    status, output = in_shell(host, f"RSRS_TRANSPORTS=shm {refuse} $RSRS doctor")
    _, finding, fix = problems(output)[-1]
    assert status == 1 and "stayed on TCP" in finding, output
    assert "path=shm" in host.run(["bash", "-c", fix.replace("rsrs ", f"{tool(host)} ")])


def test_settings_and_files(host):
    host.write("mem_default", "lots\n")
    host.write("preload_config", "# a comment\nnginx * *\n")
    env = {
        "RSRS_GATE": "never\x1b[2J",
        "RSRS_SPIN": "5",
        "RSRS_ONLY": "80,1-",
        "RS_INLINE": "x",
    }
    env |= {"RSRS_LOG_FILE": "/nowhere/log", "RSRS_CONFIG_DIR": host.folder}
    status, output = rsrs(host, "doctor", env=env)
    found = [fix for topic, _, fix in problems(output) if topic in ("settings", "files")]
    assert status == 0 and "\x1b" not in output and "preload_config:2" in output
    assert sorted(shlex.split(fix, comments=True) for fix in found) == sorted(
        [["unset", name] for name in env if name != "RSRS_CONFIG_DIR"]
        + [["sudoedit", f"{host.folder}/{name}"] for name in ("mem_default", "preload_config")]
    )


@pytest.mark.parametrize("name", ["RSRS_TRANSPORTS", "RSRS_TRANSPORT", "RSRS_EXCEPT"])
def test_slip_that_keeps_everything_on_tcp(host, name):
    _, output = rsrs(host, "doctor", env={name: "shm;80"})
    [finding] = [finding for topic, finding, _ in problems(output) if topic == "settings"]
    assert name in finding and finding.endswith("every connection stays on TCP")


@pytest.mark.root
def test_ipsec_policies_and_a_missing_route(host):
    policy = "ip xfrm policy add src {0} dst {1} dir {2}"
    script = f"""ip link set lo up
        {policy.format("192.0.2.1", "198.51.100.0/24", "out")} tmpl proto esp mode transport
        {policy.format("::/0", "2001:db8::/32", "out")} tmpl proto esp mode transport
        {policy.format("192.0.2.1", "203.0.113.0/24", "in")} tmpl proto esp mode transport
        {policy.format("192.0.2.1", "203.0.113.0/25", "out")}
        {policy.format("192.0.2.1", "192.0.2.128/25", "out")} mark 7 tmpl proto esp mode transport
        $RSRS doctor; echo ====; export RSRS_CONNECT=rdma-first
        $RSRS doctor; echo ====; $RSRS doctor 203.0.113.1; echo ====
        eval "$($RSRS doctor | grep -o 'export RSRS_EXCEPT.*')"; $RSRS doctor"""
    _, output = in_shell(host, script, "unshare", "-n")
    promoting, everyone, other_peer, cured = output.split("====\n")
    assert "fix: export RSRS_EXCEPT=192.0.2.128/25\n" in promoting
    kept = re.search(r"the policy for (.*) stay on TCP", promoting)[1]
    assert set(kept.split(",")) == {"198.51.100.0/24", "2001:db8::/32"}
    advice = re.search(r"fix: export RSRS_EXCEPT=(.*)", everyone)[1]
    assert set(advice.split(",")) == {"198.51.100.0/24", "2001:db8::/32", "192.0.2.128/25"}
    assert "no policy that RDMA would bypass" in other_peer and "no route to" in other_peer
    assert "no policy that RDMA would bypass" in cured


def test_host_with_a_device(rdma_host, rdma_peer):
    with rdma_host.sending_rdma(256 * 1024):
        status, output = rsrs(rdma_host, "doctor", rdma_peer.address)
    assert status == 0 and not problems(output) and "Working: shm and rdma" in output, output
    assert re.search(r"^ok +device .* is ACTIVE", output, re.M), output
    assert re.search(rf"^ok +address .* serves .*{rdma_host.address}", output, re.M), output
    assert re.search(rf"^ok +route .*{rdma_peer.address}", output, re.M), output


def test_faults_of_a_host_with_a_device(guest, pytestconfig):
    device = pytestconfig.getoption("rdma_device")
    script = f"""
        trap 'rdma link delete spare0; ip link delete spare; ip link delete plain' EXIT
        ip link add spare type dummy; rdma link add spare0 type {device} netdev spare
        ip link add plain up type dummy; ip address add 198.51.100.1/24 dev plain
        RSRS_TRANSPORTS=none prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock \
            $RSRS doctor 198.51.100.2"""
    status, output = in_shell(guest, script)
    fixes = {topic: fix for topic, _, fix in problems(output)}
    assert status == 1 and set(fixes) == {"device", "address", "memlock", "route"}, output
    assert fixes["device"] == "sudo ip link set spare up" and "dev spare" in fixes["address"]


def test_a_healthy_process(host):
    staged = scene(host, "fast", RSRS_SPIN_US=5)
    status, output = rsrs(host, "doctor", staged.pid)
    assert status == 0 and "RSRS_SPIN_US=5" in output and "2 connections on shm" in output, output
    report = json.loads(rsrs(host, "doctor", "--json", staged.pid)[1])
    topics = {finding["topic"] for finding in report["findings"]}
    assert topics >= {"library", "settings", "limits", "sandbox", "namespaces", "traffic"}
    assert (report["fast_connections"], report["problems"]) == (2, 0)


def test_a_process_without_the_library(host):
    status, output = rsrs(host, "doctor", host.start(["sleep", 600]).pid)
    assert status == 1 and problems(output)[0][:2] == ("library", "not loaded")
    misled = host.start(["sleep", 600], {"LD_PRELOAD": "/nowhere/librsrs.so.0"})
    assert "could not load" in rsrs(host, "doctor", misled.pid)[1]
    assert rsrs(host, "doctor", 2**31 - 1) == (1, f"rsrs: error: there is no process {2**31 - 1}\n")


@pytest.mark.parametrize(
    ("name", "settings", "advice"),
    [
        ("busy", {"RSRS_TRANSPORTS": "none"}, "RSRS_TRANSPORTS"),
        ("out_of_descriptors", {}, "prlimit --nofile="),
        ("inherited", {}, "SOCK_CLOEXEC"),
        ("peer_demoted", {}, "that is the peer"),
    ],
)
def test_each_reason_of_a_process_has_its_change(host, name, settings, advice):
    status, output = rsrs(host, "doctor", scene(host, name, **settings).pid)
    assert status == 1 and any(advice in fix for _, _, fix in problems(output)), output


def test_the_advice_for_a_process_that_is_off_cures_it(host):
    staged = scene(host, "fast")
    rsrs(host, "off", staged.pid)
    [fix] = {fix for _, _, fix in problems(rsrs(host, "doctor", staged.pid)[1])}
    assert rsrs(host, *fix.split()[1:])[0] == rsrs(host, "doctor", staged.pid)[0] == 0


@pytest.mark.redis
def test_settings_of_a_server_that_overwrites_its_environment(host):
    server = redis.serve(End(host, host.preload(RSRS_EXCEPT="22")))
    assert "RSRS_EXCEPT" not in host.read(f"/proc/{server.process.pid}/environ")
    assert "RSRS_EXCEPT=22" in rsrs(host, "doctor", server.process.pid)[1]


def test_a_rule_that_names_the_process_itself_is_clear(host):
    shutil.copy("/bin/sleep", host.folder / "my-app")
    process = host.start(["./my-app", 600], host.preload(RSRS_ONLY="my-app").env)
    process.wait_until(lambda: "librsrs" in host.read(f"/proc/{process.pid}/maps"), "its start")
    assert rsrs(host, "doctor", process.pid)[0] == 0
    assert "program:my-app" in rsrs(host, "doctor", env={"RSRS_ONLY": "my-app"})[1]


def test_the_host_as_json(host):
    assert json.loads(rsrs(host, "doctor", "--json")[1])["working"][0] == "shm"
