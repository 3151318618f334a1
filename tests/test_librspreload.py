"""Taking librspreload's place: its peers, its files and its variables."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from support.apps.result import number
from support.suites import Suite

SUITE = Suite("rsockets")
TRANSFER = ["-S", 4099, "-C", 40, "-I", 2, "-T", "verify"]
TOTAL = 4099 * 40 * 2 * 2


@dataclass(frozen=True)
class Mode:
    ours: str
    upstream: dict[str, int]
    # rstream's -T option. Both values make it call libc, not the rsocket API.
    option: str


MODES = {
    "direct": Mode("rdma-first", {}, "sockets"),
    "fork": Mode("upstream-fork", {"RDMAV_FORK_SAFE": 1}, "fork"),
}


@pytest.mark.parametrize("ours", ["server", "client", "both"])
@pytest.mark.parametrize("name", MODES)
def test_talks_to_librspreload(request, rdma_host, rdma_peer, name, ours):
    if name == "fork":
        # On iWARP, fork mode stays plain TCP.
        request.getfixturevalue("roce")
    mode, port, loads = MODES[name], rdma_host.free_port(), []
    upstream = next(Path("/usr/lib").glob("*/rsocket/librspreload.so"))

    def env(host, end):
        if ours not in (end, "both"):
            return {"LD_PRELOAD": upstream, **mode.upstream}
        loads.append(host.preload(RSRS_CONNECT=mode.ours))
        return loads[-1].env

    command = ["rstream", "-p", port, "-T", mode.option, "-T", "blocking", *TRANSFER]
    with rdma_peer.sending_rdma(TOTAL / 2):
        server = rdma_host.serve(command, port, env(rdma_host, "server"), rdma=name == "direct")
        output = rdma_peer.run([*command, "-s", rdma_host.address], env(rdma_peer, "client"))
    number(r"(?m)^custom .* ([\d.]+)$", output)
    server.finish()
    for loaded in loads:
        assert loaded.log().bytes_on("rdma") >= TOTAL and loaded.log().bytes_on("tcp") == 0


def test_fork_mode_is_plain_tcp_on_loopback(host):
    loaded, port = host.preload(RSRS_CONNECT="upstream-fork"), host.free_port()
    command = ["rstream", "-p", port, "-T", "fork", *TRANSFER]
    host.serve(command, port)
    number(r"(?m)^custom .* ([\d.]+)$", host.run([*command, "-s", host.address], loaded.env))
    assert loaded.log().reasons == {"upstream-fork"}


def with_files(host, role, files, **settings):
    for name, text in files.items():
        host.write(name, text)
    env = {"LD_PRELOAD": host.library, "RSRS_CONFIG_DIR": host.folder, **settings}
    return host.run([SUITE.binary, "--role", role], env).splitlines()


def test_files_set_the_defaults_and_variables_override_them_for_socket(host):
    files = {
        "sqsize_default": "100\r\n",
        "rqsize_default": "\ufeff200",
        "inline_default": "\n\t32 \n",
        "iomap_size": "300\n",
        "mem_default": "50000\n",
        "wmem_default": "100\n",
        "polling_time": "5\n",
        "wake_up_interval": "5000\n",
    }
    variables = {"RSRS_CONNECT": "rdma-first", "RS_SQ_SIZE": 64, "RS_RQ_SIZE": 0, "RS_INLINE": 48}
    lines = with_files(host, "sizes", files, **variables)
    assert lines == ["100 200 32 256 50000 4096", "64 200 48 256 50000 4096"]


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ("# empty\n", "not-busy"),
        ("other * * *\n", "preload-config"),
        ("rsock INET6 * *\n", "preload-config"),
        ("other * * *\r\nRSOCK\tpf_inet sock_stream tcp", "not-busy"),
    ],
)
def test_preload_config_chooses_the_sockets(host, rules, reason):
    assert with_files(host, "reason", {"preload_config": rules}) == [reason]


def test_a_bad_line_is_reported_and_the_others_apply(host):
    complaint, reason = with_files(host, "reason", {"preload_config": "a * * *\nb INET7 * *\n"})
    assert f"{host.folder}/preload_config:2: expected INET" in complaint
    assert reason == "preload-config"


@pytest.mark.parametrize(
    ("rules", "connect", "made"),
    [
        ("", "rdma-first", "kernel"),
        ("* * * *", "rdma-first", "kernel"),
        ("* * dgram *", "tcp-first", "kernel"),
        ("* * dgram *", "rdma-first", "rsocket"),
    ],
)
def test_udp_stays_in_the_kernel_unless_asked_for_twice(host, rules, connect, made):
    assert with_files(host, "udp", {"preload_config": rules}, RSRS_CONNECT=connect) == [made]
