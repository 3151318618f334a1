"""Programs that cannot load the library start, and none finds a call that its libc lacks."""

import shutil

import pytest

from support.programs import PROGRAMS
from support.project import ROOT
from support.tool import rsrs, tool

# Debian's 32-bit libc is a program too, which prints its version.
NARROW = "/usr/lib32/libc.so.6"


@pytest.fixture(params=["musl", "32-bit"])
def program(request, host):
    if request.param == "32-bit":
        return NARROW
    source = host.write("musl.c", '#include <stdio.h>\nint main(void) { puts("started"); }')
    host.run(["musl-gcc", source, "-o", "musl"])
    return host.folder / "musl"


def check_run(host, tool, program):
    warning, output = host.run([tool, "run", program]).split("\n", 1)
    assert warning.startswith("rsrs: warning:") and "stay on TCP" in warning
    assert output == host.run([program])


def test_under_the_tool(host, program):
    check_run(host, tool(host), program)


def test_under_a_tool_and_library_that_were_copied_alone(host, program):
    shutil.copy(host.library, host.folder)
    check_run(host, shutil.copy(tool(host), host.folder), program)


def test_as_the_child_of_a_preloaded_shell(host, program):
    script = f"grep -q librsrs /proc/$$/maps && {program}"
    assert rsrs(host, "run", "sh", "-c", script) == (0, host.run([program]))


def test_with_the_folder_that_the_manual_mounts_into_containers(host, program):
    host.run([ROOT / "scripts" / "install", "--no-build", "--prefix", "prefix"])
    (host.folder / "prefix/lib/rsrs").rename(host.folder / "mounted")
    shutil.rmtree(host.folder / "prefix")
    env = {"LD_PRELOAD": f"{host.folder}/mounted/$PLATFORM/librsrs.so.0"}
    assert host.run([program], env) == host.run([program])
    assert "mounted/librsrs.so.0" in host.run(["cat", "/proc/self/maps"], env)


def test_look_ups_find_only_what_libc_has(host):
    host.run(["gcc", PROGRAMS / "lookups.c", "-o", "lookups"])
    hooks = (ROOT / "tests" / "hooks.txt").read_text().split()
    command = ["./lookups", *(name for name in hooks if not name.startswith("io_uring_"))]
    assert host.run(command, {"LD_PRELOAD": host.library}) == host.run(command)


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_call_that_an_earlier_constructor_has_found_still_works(host, binding):
    host.run(
        [
            "gcc",
            "-shared",
            "-fPIC",
            f"-Wl,-z,{binding}",
            PROGRAMS / "early_lookups.c",
            "-o",
            "early.so",
        ]
    )
    host.run(["/bin/true"], {"LD_PRELOAD": "./early.so"})
    host.run(["/bin/true"], {"LD_PRELOAD": f"{host.library} ./early.so"})
