"""This release beside the one before it, which is built from the repository's history."""

import os
import re
import subprocess

import pytest

from support.ends import End, Ends
from support.programs import ASYNCIO_ECHO, WARNINGS, check_echo
from support.project import ROOT, TARGET
from support.promotion import LONG
from support.tool import scene, stat, tool

pytestmark = pytest.mark.full

COMMIT = "a99dd51"
SOURCE = TARGET / f"release-{COMMIT}"
LIBRARY, TOOL = (SOURCE / "target" / "release" / name for name in ("librsrs.so", "rsrs"))
OLD_END = pytest.mark.parametrize("old_end", ["server", "client"])
# Every setting of that release, with each of its words.
SETTINGS = {
    "RSRS_TRANSPORTS": ["shm", "rdma", "shm,rdma", "none"],
    "RSRS_ONLY": ["6379,7000-7005,10.1.0.0/16,2001:db8::/32,192.0.2.7,redis-server"],
    "RSRS_EXCEPT": ["22,sshd"],
    "RSRS_CONNECT": ["tcp-first", "rdma-first", "upstream-fork"],
    "RSRS_PROMOTE_AFTER": ["0", "128"],
    "RSRS_SPIN_US": ["0", "60"],
    "RSRS_RDMA_TOS": ["104", "0x68"],
    "RSRS_GATE": ["always", "shared"],
    "RSRS_CONFIG_DIR": ["/tmp"],
    "RSRS_STATS": ["on", "off"],
    "RSRS_LOG": ["off", "warn", "info", "debug"],
    "RSRS_LOG_FILE": ["/dev/stderr"],
}


@pytest.fixture(scope="session", autouse=True)
def build():
    if not TOOL.exists():
        SOURCE.mkdir(exist_ok=True)
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT])
        subprocess.run(["tar", "-x"], input=archive, cwd=SOURCE, check=True)
        # Cargo would otherwise take the package for a stray member of the checkout's workspace.
        with open(SOURCE / "Cargo.toml", "a") as manifest:
            manifest.write("\n[workspace]\n")
        cargo = ["cargo", "build", "--release", "--locked", "--target-dir", "target"]
        subprocess.run(cargo, cwd=SOURCE, check=True)


def mixed(server, client, old_end, **settings):
    def end(host, name):
        library = LIBRARY if name == old_end else host.library
        return End(host, host.preload(LD_PRELOAD=library, **settings))

    return Ends(end(server, "server"), end(client, "client"))


@OLD_END
@pytest.mark.parametrize("settings", [{}, {"RSRS_PROMOTE_AFTER": 0}], ids=["default", "eager"])
def test_one_host_stays_on_tcp(host, old_end, settings):
    ends = mixed(host, host, old_end, **settings)
    check_echo(ends, ASYNCIO_ECHO, ASYNCIO_ECHO)
    assert ends.client.log().bytes_on("tcp")
    ends.assert_only_tcp()


@OLD_END
@pytest.mark.parametrize("connect", ["tcp-first", "rdma-first"])
def test_two_hosts(rdma_host, rdma_peer, old_end, connect):
    ends = mixed(rdma_host, rdma_peer, old_end, RSRS_CONNECT=connect, RSRS_PROMOTE_AFTER=0)
    # Python needs over a minute for it in emulated guests.
    check_echo(ends, ASYNCIO_ECHO, ASYNCIO_ECHO, timeout=LONG)
    if connect == "rdma-first":
        ends.assert_carried("rdma")


def test_programs_that_were_built_for_it_run(host):
    for role in "server", "client":
        source, linking = SOURCE / "examples" / f"echo_{role}.c", [f"-L{LIBRARY.parent}", "-lrsrs"]
        host.run(["gcc", *WARNINGS, f"-I{SOURCE}/include", source, "-o", role, *linking])
    port, env = host.free_port(), {"LD_LIBRARY_PATH": host.library.parent, "LD_BIND_NOW": 1}
    server = host.serve(["./server", host.address, port], port, env)
    assert os.path.realpath(host.library) in host.read(f"/proc/{server.pid}/maps")
    assert "over shared memory" in host.run(["./client", host.address, port], env)


def test_declarations_and_symbols_remain(host):
    def declarations(folder):
        text = host.run(["gcc", "-fpreprocessed", "-dD", "-E", "-P", folder / "include" / "rsrs.h"])
        return {
            " ".join(part.split()) for part in re.split(r"[;{}]|^#.*", text, flags=re.MULTILINE)
        }

    def symbols(library):
        lines = host.run(["nm", "-D", "--defined-only", "-j", library]).split()
        return {line.partition("@")[0] for line in lines}

    assert declarations(SOURCE) <= declarations(ROOT)
    assert symbols(LIBRARY) <= symbols(host.library)


def test_settings_remain(host):
    assert set(re.findall(r"`(RSRS_\w+)`", (SOURCE / "docs/settings.md").read_text())) == {
        *SETTINGS
    }
    for name, values in SETTINGS.items():
        flag = "--" + name.removeprefix("RSRS_").lower().replace("_", "-")
        for value in values:
            outputs = [
                host.run([each, "run", flag, value, "printenv", name])
                for each in (TOOL, tool(host))
            ]
            assert [output.splitlines()[-1] for output in outputs] == [value, value]
            assert name not in outputs[1].replace(outputs[0], "")


@pytest.mark.parametrize("command", ["run", "stat", "doctor", "ping", "completions"])
def test_flags_remain(host, command):
    old, new = (
        set(
            re.findall(
                r"^ +((?:-\w, )?--[\w-]+)", host.run([each, command, "--help"]), re.MULTILINE
            )
        )
        for each in (TOOL, tool(host))
    )
    assert old and old <= new | {flag.rpartition(" ")[2] for flag in new}


def test_reason_codes_remain():
    def codes(folder):
        text = (folder / "docs" / "troubleshooting.md").read_text()
        return set(re.findall(r"^\| `([a-z-]+)` \|", text, re.MULTILINE))

    assert "not-busy" in codes(SOURCE) and codes(SOURCE) <= codes(ROOT)


def test_json_fields_and_metrics_remain(host):
    def look(command, library):
        pid = scene(host, "fast", LD_PRELOAD=library).pid
        row = next(row for row in stat(host, pid, command=[command]) if row["path"] == "shm")
        metrics = host.run([command, "stat", "--prometheus", pid])
        fields = {(name, type(value)) for name, value in row.items()}
        return fields | set(re.findall(r"^# TYPE .*", metrics, re.MULTILINE))

    assert look(TOOL, LIBRARY) <= look(tool(host), host.library)
