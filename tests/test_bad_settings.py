"""Bad settings, set-uid programs, and a log that never harms the program."""

import os
import socket
import subprocess
import sys

import pytest

from support.tool import scene

OPENS_A_SOCKET = "import socket; socket.socket()"
# Each of its ends logs a line when it is closed.
CONNECTS = """
import os, socket
def connect():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            client.send(b"x")
            listener.accept()[0].close()
"""


def python(library, code, stderr=subprocess.PIPE, **settings):
    """What a preloaded program, which must succeed, writes to stderr."""
    env = {"LD_PRELOAD": str(library)} | {name: str(value) for name, value in settings.items()}
    command = [sys.executable, "-I", "-S", "-c", CONNECTS + code]
    return subprocess.run(command, env=env, stderr=stderr, timeout=60, check=True, text=True).stderr


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("RSRS_TRANSPORTS", "shm, rdma"),
        ("RSRS_CONNECT", "tcp-first"),
        ("RSRS_PROMOTE_AFTER", "number"),
        ("RSRS_SPIN_US", "microseconds"),
        ("RSRS_RDMA_TOS", "0 to 255"),
        ("RSRS_GATE", "always or shared"),
        ("RSRS_LOG", "off, warn"),
    ],
)
def test_bad_value_is_reported_once_and_an_empty_one_is_fine(library, name, allowed):
    code = "connect(); os.fork() or os._exit(0); connect()"
    [line] = python(library, code, **{name: "-1\n\x1b[2J"}).splitlines()
    assert name in line and allowed in line and "\x1b" not in line
    assert python(library, code, **{name: " "}) == ""


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        *[("RSRS_TRANSPORTS", off, "disabled") for off in ("off", "No", "0", "false", '"none"')],
        ("RSRS_EXCEPT", '"python3"', "excluded"),
        ("RSRS_EXCEPT", "'22','127.0.0.1'\r", "excluded"),
        ("RSRS_ONLY", '"python3"', None),
        ("RSRS_CONFIG_DIR", "/dev/null", None),
        ("RSRS_STATS", "0", "no-statistics"),
    ],
)
def test_restriction_works_as_people_type_it(host, name, value, reason):
    staged = scene(host, "busy", **{name: value})
    assert staged.row["reason"] == reason and "warn" not in staged.process.output


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("RSRS_TRANSPORTS", "nnoe", "disabled"),
        ("RSRS_TRANSPORTS", "none\udcff", "disabled"),
        ("RSRS_TRANSPORT", "none", "disabled"),
        ("RSRS_PROMOTE_AFTER", "1,000,000", "disabled"),
        ("RSRS_EXCEPT", "22,127.0.0/8", "excluded"),
        ("RSRS_EXCEPT", "db.example.com", "excluded"),
        ("RSRS_EXCEPT", "python\udcff", "excluded"),
        ("RSRS_ONLY", ",", "excluded"),
        ("RSRS_CONFIG_DIR", "/no/such/folder", "preload-config"),
    ],
)
def test_slip_in_a_restriction_keeps_tcp_and_says_so(host, name, value, reason):
    staged = scene(host, "busy", **{name: value})
    assert (staged.row["path"], staged.row["reason"]) == ("tcp", reason)
    [line] = [line for line in staged.process.output.splitlines() if "warn" in line]
    assert name in line and "expected" in line and line.endswith("on TCP")


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("nginx * *\n"),
        lambda path: path.write_text("nginx * * *\n", encoding="utf-16"),
        lambda path: path.mkdir(),
        lambda path: path.symlink_to("moved"),
    ],
    ids=["bad-line", "utf-16", "unreadable", "dangling"],
)
def test_unusable_preload_config_keeps_tcp_and_says_so(host, tmp_path, make):
    make(tmp_path / "preload_config")
    staged = scene(host, "busy", RSRS_CONFIG_DIR=f'"{tmp_path}"')
    assert staged.row["reason"] == "preload-config"
    assert "preload_config" in staged.process.output and "stay on TCP" in staged.process.output


def test_case_and_spaces_do_not_matter(library, tmp_path):
    log = tmp_path / "Log"
    settings = {"RSRS_LOG": " Info ", "RSRS_TRANSPORTS": "NONE\t", "RSRS_LOG_FILE": f" {log} "}
    assert python(library, "connect()", **settings) == ""
    assert "reason=disabled" in log.read_text()


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_unusable_log_file_falls_back_to_stderr(library, tmp_path, make):
    make(tmp_path / "log")
    output = python(library, "connect()", RSRS_LOG="info", RSRS_LOG_FILE=tmp_path / "log")
    assert output.count("RSRS_LOG_FILE") == 1 and "closed" in output


def test_huge_config_files_are_refused(library, tmp_path):
    config = tmp_path / "preload_config"
    config.write_bytes(b"\n" * 2**20)
    assert python(library, OPENS_A_SOCKET, RSRS_CONFIG_DIR=tmp_path) == ""
    for size in (2**20 + 1, 2**40):
        os.truncate(config, size)
        [line] = python(library, OPENS_A_SOCKET, RSRS_CONFIG_DIR=tmp_path).splitlines()
        assert "preload_config" in line and "too large" in line
    config.unlink()
    config.symlink_to("/dev/zero")
    assert "too large" in python(library, OPENS_A_SOCKET, RSRS_CONFIG_DIR=tmp_path)


def test_a_file_of_nonsense_gives_few_lines(library, tmp_path):
    (tmp_path / "preload_config").write_bytes(b"x\n" * 2**19)
    lines = python(library, OPENS_A_SOCKET, RSRS_CONFIG_DIR=tmp_path).splitlines()
    assert len(lines) == 21 and f"{2**19 - 20} more lines" in lines[-1]


@pytest.mark.root
def test_set_uid_program_ignores_settings(host):
    source = host.write(
        "user.c", "#include <unistd.h>\nint main(void) { return getuid() != geteuid(); }"
    )
    folder = host.library.parent
    libraries = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-Wl,--no-as-needed", "-lrsrs"]
    host.run(["gcc", source, "-o", "user", *libraries])
    log = host.folder / "log"
    settings = {"RSRS_LOG": "debug", "RSRS_GATE": "bad", "RSRS_LOG_FILE": log}
    # Differing real and effective users are what a set-uid file gives, on any mount.
    privileged = host.start(["setpriv", "--ruid=54321", "./user"], settings)
    assert (privileged.wait(), privileged.output, log.exists()) == (1, "", False)
    host.run(["./user"], settings)
    assert "RSRS_GATE" in log.read_text()


@pytest.mark.parametrize("level", ["off", "debug"])
def test_log_spares_a_file_that_became_descriptor_2(library, tmp_path, level):
    (tmp_path / "preload_config").write_text("nonsense")
    data = tmp_path / "data"
    code = f"os.close(2); file = open('{data}', 'w'); assert file.fileno() == 2; connect()"
    python(library, code, RSRS_LOG=level, RSRS_CONFIG_DIR=tmp_path)
    assert data.read_text() == ""


def test_log_spares_a_connection_that_was_inherited_as_descriptor_2(library):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        with listener.accept()[0] as server:
            code = "connect(); os.write(2, b'own')"
            python(library, code, stderr=server, RSRS_LOG="debug", RSRS_GATE="bad")
    with client:
        assert client.recv(100, socket.MSG_WAITALL) == b"own"


@pytest.mark.parametrize(
    ("replace", "goes_on"), [("os.dup2", True), ("ctypes.CDLL('libc.so.6').dup2", False)]
)
def test_log_spares_a_file_that_took_its_number(library, tmp_path, replace, goes_on):
    log, data = tmp_path / "log", tmp_path / "data"
    code = f"""
import ctypes
[number] = (fd for fd in range(1024) if os.path.realpath(f"/proc/self/fd/{{fd}}") == "{log}")
{replace}(os.open("{data}", os.O_WRONLY | os.O_CREAT), number)
connect()
"""
    python(library, code, RSRS_LOG="info", RSRS_LOG_FILE=log)
    assert data.read_text() == ""
    assert ("closed" in log.read_text()) == goes_on


def test_log_raises_no_signal(library, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    python(library, "connect()", stderr=writer, RSRS_LOG="info", RSRS_GATE="bad")
    os.close(writer)
    code = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
connect()
"""
    python(library, code, RSRS_LOG="info", RSRS_LOG_FILE=tmp_path / "log")
