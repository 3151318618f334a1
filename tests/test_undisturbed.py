"""Programs that the library could break without speeding them up. Each also runs without it."""

import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

from support.programs import PROGRAMS, WARNINGS
from support.project import ROOT
from support.suites import Suite
from support.tool import as_user, scene

SUITE = Suite("undisturbed")
SOURCES = PROGRAMS / "neighbours"
SHARED = ["-shared", "-fPIC"]


def build(host, source, output, *options):
    search = [f"-I{ROOT / 'include'}", "-L.", f"-Wl,-rpath,{host.folder},--no-as-needed"]
    host.run(["gcc", *WARNINGS, "-pthread", *search, SOURCES / source, "-o", output, *options])
    return host.folder / output


def run_both_ways(host, *command):
    """Returns the output under the library, and its log."""
    host.run(command)
    loaded = host.preload()
    return host.run(command, loaded.env), loaded.log()


def marked_cases():
    privileged = SUITE.tagged("root")
    return [pytest.param(it, marks=[pytest.mark.root] * (it in privileged)) for it in SUITE.cases]


@pytest.mark.parametrize("case", marked_cases())
def test_case(host, case):
    SUITE.run(host, case)
    SUITE.run(host, case, path="shm", env=host.preload().env)


@pytest.mark.parametrize("case", SUITE.tagged("unlogged"))
def test_case_without_a_log(host, case):
    """The log takes a descriptor, and system calls of its own."""
    SUITE.run(host, case, path="shm", env={"LD_PRELOAD": host.library, "TEST_HANG_SECONDS": 100})


@pytest.mark.parametrize("connects", ["before", "after"])
def test_plugin_with_deep_binding_reads_and_chains_handlers(host, connects):
    build(host, "deep_binding.c", "plugin.so", "-DPLUGIN", *SHARED)
    _, log = run_both_ways(host, build(host, "deep_binding.c", "program"), connects)
    log.assert_carried("shm")


def test_first_calls_leave_the_loader_alone(host):
    build(host, "loader_state.c", "plugin.so", "-DPLUGIN", *SHARED)
    run_both_ways(host, build(host, "loader_state.c", "program"))


def test_jvm_that_is_linked_with_libjsig(host):
    home = Path(shutil.which("javac")).resolve().parents[1]
    host.run(["javac", "-d", ".", SOURCES / "Faults.java"])
    options = [f"-I{home / folder}" for folder in ("include", "include/linux")]
    for folder in ("lib", "lib/server"):
        options += [f"-L{home / folder}", f"-Wl,-rpath,{home / folder}"]
    program = build(host, "embedded_jvm.c", "program", *options, "-ljsig", "-ljvm")
    run_both_ways(host, program)
    run_both_ways(host, program, "connect")[1].assert_carried("shm")


def test_coroutines_that_switch_in_their_own_hooks(host):
    build(host, "coroutine_hooks.c", "libcoroutines.so", *SHARED)
    reason, _ = run_both_ways(host, build(host, "busy.c", "program", "-lcoroutines"))
    assert reason.strip() == "other-hooks"


def faketime():
    return next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))


@pytest.mark.parametrize("order", ["{ours} {other}", "{other} {ours}"], ids=["before", "after"])
def test_frozen_clock_leaves_timeouts_and_the_fast_path(host, order):
    libraries = order.format(ours=host.library, other=faketime())
    env = {"LD_PRELOAD": libraries, "FAKETIME": "2001-02-03 04:05:06"}
    assert host.run([build(host, "busy.c", "program")], env) == "shm\n"


def test_stat_tells_why_the_library_stands_aside(host):
    staged = scene(host, "busy", LD_PRELOAD=f"{host.library} {faketime()}", FAKETIME="+0 x2")
    assert (staged.row["path"], staged.row["reason"]) == ("tcp", "other-hooks")


@pytest.mark.parametrize(
    "options",
    [
        "-fsanitize=address",
        "-fsanitize=address -DOWN_OPTIONS",
        "-fsanitize=address -static-libasan",
        "-fsanitize=thread",
        "-fsanitize=thread -static-libtsan",
    ],
)
def test_sanitizer_runs_clean(host, options):
    # With more random bits in its addresses, a kernel crashes these old runtimes now and then.
    program = build(host, "busy.c", "program", *options.split())
    reason, _ = run_both_ways(host, "setarch", "--addr-no-randomize", program)
    assert reason.strip() == "sanitizer"


def test_librarys_own_functions_with_the_names_of_r_calls(host):
    build(host, "namesakes.c", "libown.so", "-DMARK=7", *SHARED)
    source = host.write("user.c", "int mark(void); int main(void) { return mark() != 7; }")
    run_both_ways(host, build(host, source, "program", "-lown", "-lrdmacm"))


def test_plugins_own_functions_with_the_names_of_r_calls(host):
    for mark in (1, 2):
        build(host, "namesakes.c", f"plugin{mark}.so", f"-DMARK={mark}", *SHARED)
    code = """
import ctypes
getattr(ctypes.CDLL(None), "rpoll", lambda *_: 0)(None, 0, 0)
first, second = (ctypes.CDLL(f"./plugin{mark}.so") for mark in (1, 2))
assert (first.mark(), second.mark(), first.mark()) == (1, 2, 1)
"""
    run_both_ways(host, "/usr/bin/python3", "-c", code)


def test_old_and_new_ways_to_start_a_program(host):
    host.write("script", "exit 0\n", mode=0o755)
    build(host, "spawns.c", "libnewer.so", "-DNEWER_LIBC", *SHARED)
    _, log = run_both_ways(host, build(host, "spawns.c", "program", "-lnewer"))
    assert len({event.source for event in log.events if event.reason == "exec"}) == 4, log.text


def test_hooks_have_every_version_in_which_libcs_functions_differ(host, library):
    def versions(file):
        listing = host.run(["nm", "-D", "--defined-only", file])
        found = defaultdict(dict)
        for address, name, version in re.findall(r"^(\w+) [TW] (\w+)(\S*)$", listing, re.M):
            found[name][version] = address
        return found

    ours, libcs = versions(library), versions(host.run(["gcc", "-print-file-name=libc.so.6"])[:-1])
    assert "posix_spawn" in ours.keys() & libcs.keys()
    for name in ours:
        differ = len(set(libcs[name].values())) > 1
        assert ours[name].keys() == (libcs[name].keys() if differ else {""}), name


@pytest.mark.root
@pytest.mark.parametrize(
    ("preparation", "is_allowed"),
    [
        ("true", True),
        ("rm $list", False),
        ("echo /usr/bin/program >$list", False),
        ("chmod g+w $list", False),
        ("chown 54321 $list", False),
        ("chmod o+w /etc/rsrs", False),
    ],
)
def test_set_uid_program_stays_on_tcp_unless_root_names_it(host, preparation, is_allowed):
    program = build(host, "busy.c", "program")
    # Differing real and effective users are what a set-uid file gives, on any mount.
    script = f"""
        mount -t tmpfs -o mode=755 none /etc; umask 022; mkdir /etc/rsrs
        list=/etc/rsrs/privileged-programs; printf '%s\\n' /bin/other {program} >$list
        {preparation}
        echo {host.library} >/etc/ld.so.preload
        exec setpriv --ruid=54321 {program}
    """
    reason = host.run(["unshare", "--mount", "sh", "-ec", script]).strip()
    assert reason == "shm" if is_allowed else reason == "privileged"


@pytest.mark.root
def test_programs_print_their_versions_as_usual(host, library):
    programs = (ROOT / "tests" / "debian-programs.txt").read_text().split()
    script = """
        for name; do
            file=$(type -P "$name") || { echo "$name is not installed"; exit 1; }
            echo "== $name"; LD_PRELOAD=$LIBRARY "$file" --version; echo "status $?"
        done
    """
    isolate = ["unshare", "--net", "--ipc", "--uts", "--pid", "--fork", "--mount-proc"]
    command = [*isolate, *as_user(54321), "bash", "-c", script, "bash", *programs]
    env = {"PATH": "/usr/bin:/usr/sbin:/bin:/sbin", "HOME": "/nonexistent"}
    usual = host.run(command, {"LIBRARY": "", **env})
    assert len(programs) >= 200 and usual.count("status 0") > 0.9 * len(programs)
    assert host.run(command, {"LIBRARY": shutil.copy(library, host.folder), **env}) == usual


@pytest.mark.parametrize("connect", ["tcp-first", "rdma-first"])
def test_a_truncated_mapping_on_rdma(rdma_host, roce, connect):
    env = rdma_host.preload(RSRS_TRANSPORTS="rdma", RSRS_CONNECT=connect, TEST_HANG_SECONDS=120).env
    SUITE.run(rdma_host, "truncated_mapping_gives_efault", path="rdma", env=env)
