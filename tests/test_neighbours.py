"""The library beside other preloaded code, in programs that start oddly, and in a whole shell."""

import pytest

from support.ends import Ends
from support.programs import ASYNCIO_ECHO, PROGRAMS, WARNINGS, check_echo


@pytest.mark.parametrize("allocator", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
@pytest.mark.parametrize("order", ["{ours} {other}", "{other} {ours}"], ids=["before", "after"])
def test_beside_an_allocator(host, library, allocator, order):
    ends = Ends.on(host, host, "both", LD_PRELOAD=order.format(ours=library, other=allocator))
    assert allocator in ends.client.run(["cat", "/proc/self/maps"])
    check_echo(ends, ASYNCIO_ECHO, ASYNCIO_ECHO)
    ends.assert_carried("shm")


@pytest.mark.parametrize("start", ["-DSTARTS_EARLY", "-USTARTS_EARLY"])
def test_a_fork_locks_the_allocator_after_the_library(host, start):
    """The library waits for threads in verbs calls, which allocate."""
    shared = ["-shared", "-fPIC", PROGRAMS / "allocator.c", "-o", "liballocator.so"]
    host.run(["gcc", *WARNINGS, start, *shared])
    link = ["-Wl,--no-as-needed", "-L.", "-lallocator", f"-Wl,-rpath,{host.folder}"]
    host.run(["gcc", *WARNINGS, PROGRAMS / "forker.c", *link, "-o", "forker"])
    output = host.run(["./forker"], {"LD_PRELOAD": host.library, "RSRS_LOG": "info"})
    steps = ["path=shm", "the allocator is locked with threads=1"]
    assert sorted(steps, key=output.index) == steps, output


def test_static_constructor_and_destructor_use_sockets(host):
    host.run(["g++", *WARNINGS, "-shared", "-fPIC", PROGRAMS / "early.cpp", "-o", "libearly.so"])
    host.run(["g++", "-L.", "-learly", f"-Wl,-rpath,{host.folder}", "-o", "early"])
    loaded = host.preload()
    assert host.run(["./early"], loaded.env) == "verified\n" * 2
    loaded.log().assert_carried("shm")


def test_static_program_stays_on_tcp(host):
    host.run(["gcc", *WARNINGS, "-static", PROGRAMS / "static_client.c", "-o", "client"])
    ends = Ends.on(host, host, "both")
    check_echo(ends, ASYNCIO_ECHO, ["./client"])
    ends.assert_only_tcp()


SHELL_SESSIONS = {
    "bash": r"""
        exec 3>three 200>high; echo low >&3; echo high >&200; exec 3>&- 200>&-; cat three high
        seq 100000 | sort -rn | tail -n 1; diff <(echo a) <(echo b) | wc -l
        coproc cat; echo piped >&"${COPROC[1]}"; read -r line <&"${COPROC[0]}"; echo "$line"
        kill "$COPROC_PID"; wait "$COPROC_PID" || echo "status $?"
        trap 'echo trapped' USR1; kill -USR1 $$; trap -p USR1
        yes | head -n 1; echo "${PIPESTATUS[@]}"
        ls /proc/self/fd | head -n 4
    """,
    "git": r"""
        export GIT_CONFIG_GLOBAL=/dev/null GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=test
        export GIT_{AUTHOR,COMMITTER}_DATE=2001-01-01T00:00:00Z
        git init -q -b main one; seq 100000 >one/file
        git -C one add file; git -C one commit -qm one
        git clone -q "file://$PWD/one" two; git -C two gc -q; git -C two fsck; git -C two log --stat
    """,
    "gcc": r"""
        echo '#include <stdio.h>
        int main(void) { puts("compiled"); }' >hello.c
        echo 'hello: hello.c; @gcc -O2 -pipe -o $@ $<' >Makefile; make -s -j2; ./hello
    """,
    "cargo": r"""
        unset CARGO_TARGET_DIR; cargo new -q --vcs none hello; cd hello
        echo 'fn main() {}' >build.rs; cargo build -q --offline; target/debug/hello
    """,
}


@pytest.mark.parametrize("tool", SHELL_SESSIONS)
def test_tools_work_as_usual_with_the_library_exported(host, library, tool):
    def session(name, env):
        (host.folder / name).mkdir()
        return host.run(["bash", "-ec", SHELL_SESSIONS[tool]], env, cwd=host.folder / name)

    usual = session("usual", {})
    assert usual and session("preloaded", {"LD_PRELOAD": library}) == usual
