"""include/rsrs.h, the library's symbols, and programs that link with it."""

import random
import re
import select
import socket
from pathlib import Path

import pytest

from support.host import HANG_LIMIT
from support.programs import PROGRAMS, WARNINGS
from support.project import ROOT

INCLUDE = f"-I{ROOT / 'include'}"
HEADER = (ROOT / "include" / "rsrs.h").read_text()
CALLS = set(re.findall(r"^\w+ (\w+)\(", HEADER, re.MULTILINE))
RSOCKET_CALLS = CALLS - {"rsrs_socket_info"}
OURS, UPSTREAM = "<rsrs.h>", "<rdma/rsocket.h>"
C, CXX = ["gcc", "-xc"], ["g++", "-xc++"]
STANDARDS = {
    **dict.fromkeys(("c99", "gnu11", "c2x"), C),
    **dict.fromkeys(("c++98", "c++20"), CXX),
}


def user_of_everything(headers, extra=()):
    """A program that names every call, and holds the constants to their values."""
    includes = "".join(f"#include {header}\n" for header in headers)
    calls = ", ".join(f"(call){name}" for name in sorted([*CALLS, *extra]))
    return f"""{includes}
        typedef void (*call)(void);
        call calls[] = {{{calls}}};
        typedef char options[SOL_RDMA == 0x10000 && RDMA_SQSIZE == 0 && RDMA_RQSIZE == 1
            && RDMA_INLINE == 2 && RDMA_IOMAPSIZE == 3 && RDMA_ROUTE == 4 ? 1 : -1];
        typedef char info[sizeof(struct rsrs_socket_info) == 96 && RSRS_PATH_RDMA == 2 ? 1 : -1];
        int main(void) {{ return 0; }}
    """


def check_syntax(host, standard, headers, *options):
    source = host.write("user.c", user_of_everything(headers))
    strict = [f"-std={standard}", "-pedantic", "-Wshadow", *WARNINGS, "-fsyntax-only"]
    return host.run([*STANDARDS[standard], *strict, INCLUDE, *options, source])


def link(host, compiler, source, *options):
    program, folder = host.folder / source.stem, host.library.parent
    libraries = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lrsrs"]
    host.run([*compiler, *WARNINGS, *options, source, "-o", program, *libraries])
    return program


def linked_env(host):
    """The library's log, with no preloading."""
    logged = host.preload()
    del logged.env["LD_PRELOAD"]
    return logged


@pytest.mark.parametrize("standard", STANDARDS)
@pytest.mark.parametrize(
    "headers", [[OURS], [OURS, UPSTREAM], [UPSTREAM, OURS]], ids=["alone", "first", "last"]
)
def test_header_compiles(host, standard, headers):
    assert check_syntax(host, standard, headers) == ""


@pytest.mark.parametrize("standard", STANDARDS)
def test_header_compiles_where_rdma_core_is_not_installed(host, standard):
    search = host.run([*STANDARDS[standard], "-E", "-v", "/dev/null", "-o", "/dev/null"])
    without = host.folder / "include"
    without.mkdir()
    for entry in Path("/usr/include").iterdir():
        if entry.name not in ("rdma", "infiniband"):
            (without / entry.name).symlink_to(entry)
    folders = re.findall(r"^ (/\S+)$", search, re.MULTILINE)
    options = [f"-isystem{without if each == '/usr/include' else each}" for each in folders]
    included = check_syntax(host, standard, [OURS], "-nostdinc", "-H", *options)
    assert "rsrs.h" in included and "rsocket.h" not in included


def test_header_documents_and_covers_the_rsocket_api():
    upstream = Path("/usr/include/rdma/rsocket.h").read_text()
    assert set(re.findall(r"^\w+ (r\w+)\(", upstream, re.MULTILINE)) <= RSOCKET_CALLS
    assert set(re.findall(r"\*/\n\w+ (\w+)\(", HEADER)) == CALLS


def test_exports_are_the_header_and_the_hooks(host, library):
    symbols = host.run(["nm", "-D", "--defined-only", "--format=just-symbols", library]).split()
    hooks = (ROOT / "tests" / "hooks.txt").read_text().split()
    assert {symbol.partition("@")[0] for symbol in symbols} == CALLS | set(hooks)


def test_only_glibc_is_needed_to_load(host, library):
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", host.run(["readelf", "-d", library]))
    assert "libc.so.6" in needed
    glibc = r"ld-linux.*|lib(c|dl|m|pthread|rt|util)\.so\.\d"
    assert [name for name in needed if not re.fullmatch(glibc, name)] == []


@pytest.mark.parametrize("compiler", [C, CXX], ids=["c", "c++"])
@pytest.mark.parametrize("header", [OURS, UPSTREAM], ids=["ours", "upstream"])
def test_program_links_and_runs(host, compiler, header):
    program = link(host, compiler, PROGRAMS / "linked.c", INCLUDE, f"-DHEADER={header}")
    logged = linked_env(host)
    assert host.run([program, "rsocket", "r"], logged.env) == "verified\n"
    logged.log().assert_carried("shm")


def test_libc_calls_work_on_an_rsocket(host):
    program, logged = link(host, C, PROGRAMS / "linked.c", INCLUDE), linked_env(host)
    assert host.run([program, "rsocket", "libc"], logged.env) == "verified\n"
    logged.log().assert_carried("shm")


@pytest.mark.parametrize("calls", ["libc", "r"])
def test_linking_leaves_plain_sockets_on_tcp(host, calls):
    program, logged = link(host, C, PROGRAMS / "linked.c", INCLUDE), linked_env(host)
    assert host.run([program, "socket", calls], logged.env) == "verified\n"
    logged.log().assert_only_tcp()


def test_preloading_a_linked_program_accelerates_plain_sockets_too(host):
    program, loaded = link(host, C, PROGRAMS / "linked.c", INCLUDE), host.preload()
    assert host.run([program, "socket", "libc"], loaded.env) == "verified\n"
    loaded.log().assert_carried("shm")


def test_preloading_takes_the_r_calls_from_librdmacm_and_no_others(host, library):
    kept = {"rdma_create_id", "rdma_getaddrinfo", "rdma_freeaddrinfo", "rdma_connect"}
    # Only recent versions of librdmacm have the repoll calls.
    taken = {name for name in RSOCKET_CALLS if not name.startswith("repoll_")}
    source = user_of_everything([UPSTREAM, OURS], kept)
    for name in CALLS - taken:
        source = source.replace(f"(call){name}", "0")
    host.run([*C, INCLUDE, host.write("user.c", source), "-o", "user", "-lrdmacm"])
    env = host.preload(LD_DEBUG="bindings", LD_BIND_NOW=1).env
    pattern = r"binding file \./user \[0\] to (\S+) \[0\]: normal symbol `(\w+)'"
    owners = {name: owner for owner, name in re.findall(pattern, host.run(["./user"], env))}
    assert {owners[name] for name in taken} == {str(library)}
    assert {Path(owners[name]).name for name in kept} == {"librdmacm.so.1"}


def example(host, name):
    source = ROOT / "examples" / f"{name}.c"
    return link(host, C, source, INCLUDE, "-std=c99", "-pedantic", "-pthread")


@pytest.mark.parametrize("name", ["echo_server", "rpoll_server", "repoll_server"])
def test_examples(host, name):
    server, client, port = example(host, name), example(host, "echo_client"), host.free_port()
    host.serve([server, host.address, port], port)
    for _ in range(2):
        for process in [host.start([client, host.address, port]) for _ in range(6)]:
            assert process.wait() == 0
            assert process.output == "5000 messages echoed over shared memory\n"


@pytest.mark.parametrize("name", ["rpoll_server", "repoll_server"])
def test_example_serves_others_beside_a_client_that_does_not_read(host, name):
    port = host.free_port()
    host.serve([example(host, name), host.address, port], port)
    with socket.create_connection((host.address, port)) as slow:
        slow.setblocking(False)
        data, sent = random.Random(0).randbytes(32 << 20), 0
        while sent < len(data) and select.select([], [slow], [], 0.2)[1]:
            sent += slow.send(data[sent : sent + 65536])
        assert "5000 messages" in host.run([example(host, "echo_client"), host.address, port])
        slow.settimeout(HANG_LIMIT)
        slow.shutdown(socket.SHUT_WR)
        assert slow.makefile("rb").read() == data[:sent]


@pytest.mark.parametrize("name", ["rpoll_server", "repoll_server"])
def test_example_lets_clients_wait_at_the_limit_of_descriptors(host, name):
    port = host.free_port()
    host.serve(["prlimit", "--nofile=32", example(host, name), host.address, port], port)
    clients = [socket.create_connection((host.address, port), HANG_LIMIT) for _ in range(48)]
    for client in clients:
        with client:
            client.sendall(b"x")
            assert client.recv(1) == b"x"


def test_man_page_has_every_declaration():
    page = " ".join((ROOT / "docs" / "rsrs.3").read_text().split())
    declarations = re.findall(r"^\w+ \w+\([^;]*\);", HEADER, re.MULTILINE)
    assert len(declarations) == len(CALLS)
    assert [each for each in declarations if " ".join(each.split()) not in page] == []
