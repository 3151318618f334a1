"""`rsrs run`, and the tool's help."""

import re
import shutil

import pytest

from support.apps import redis
from support.ends import End
from support.log import Log
from support.project import ROOT
from support.tool import rsrs, tool

COMMANDS = ["run", "advise", "stat", "off", "on", "doctor", "ping", "completions"]
SHOW_PRELOAD = ["printenv", "LD_PRELOAD"]


@pytest.mark.redis
def test_accelerates_redis(host):
    port, run = host.free_port(), [tool(host), "run"]
    host.serve([*run, "redis-server", "--bind", host.address, "--port", port, "--save", ""], port)
    logged = [*run, "--log", "info", "--log-file", "client.log"]
    host.run([*logged, "redis-benchmark", "-p", port, "-c", 1, "-n", 2000, "-t", "ping_inline"])
    Log(host.read("client.log")).assert_carried("shm")


def test_becomes_the_program(host):
    script = 'echo $$ "$@"; grep SigIgn /proc/$$/status; exit 7'
    words = ["sh", "-c", script, "sh", "--help", "--log", "a b", ""]
    for trap in "true", "trap '' PIPE":
        outer = ["sh", "-c", f'{trap}; exec "$@"', "sh"]
        ours, plain = host.start([*outer, tool(host), "run", *words]), host.start([*outer, *words])
        assert (ours.wait(), plain.wait()) == (7, 7)
        assert ours.output == plain.output.replace(str(plain.pid), str(ours.pid), 1)


def test_keeps_other_preloads_and_adds_itself_once(host):
    nested = ["run", tool(host), "run", *SHOW_PRELOAD]
    expected = f"libm.so.6:libutil.so.1:{host.library.parent}/preload/$PLATFORM/librsrs.so.0\n"
    assert rsrs(host, *nested, env={"LD_PRELOAD": "libm.so.6 libutil.so.1"}) == (0, expected)


@pytest.mark.redis
def test_library_in_a_folder_with_a_space(host):
    folder = host.folder / "my tools"
    folder.mkdir()
    for file in tool(host), host.library:
        shutil.copy(file, folder)
    server = redis.serve(End(host, host.preload()))
    client = ["redis-cli", "-p", server.port, "-r", 1000, "ping"]
    run, env = [folder / "rsrs", "run", "--log", "info"], {"XDG_CACHE_HOME": host.folder}
    host.folder.joinpath("rsrs").mkdir(0o700)
    assert "path=shm" in host.run([*run, *client], env)


@pytest.mark.root
def test_a_private_cache_does_not_hide_the_library_from_another_user(host):
    folder, env = host.folder / "my tools", {"XDG_CACHE_HOME": host.folder}
    folder.mkdir()
    host.folder.joinpath("rsrs").mkdir(0o700)
    words = ["run", "--library", shutil.copy(host.library, folder), "setpriv", "--reuid=54321"]
    assert rsrs(host, *words, "grep", "-q", "librsrs", "/proc/self/maps", env=env) == (0, "")


@pytest.mark.redis
@pytest.mark.parametrize("name", ["my tools", "12:00", "a;$LIB"])
def test_a_link_in_the_cache_stands_for_a_folder_that_the_loader_cannot_name(host, name):
    folder, env = host.folder / name, {"XDG_CACHE_HOME": host.folder / "cache"}
    shutil.copytree(host.library.parent / "preload", folder / "preload", symlinks=True)
    for file in tool(host), host.library:
        shutil.copy(file, folder)
    port = redis.serve(End(host, host.preload())).port
    client = ["env", "LD_LIBRARY_PATH=/opt", "redis-cli", "-p", port, "-r", 1000, "ping"]
    for _ in range(2):
        output = host.run([folder / "rsrs", "run", "--log", "info", *client], env)
        assert "path=shm" in output and "ld.so" not in output
    assert "/$PLATFORM/" in host.run([folder / "rsrs", "run", *SHOW_PRELOAD], env)


def test_no_link_is_kept_where_others_could_replace_it(host):
    folder, cache = host.folder / "a:b", host.folder / "rsrs"
    for each in folder, cache:
        each.mkdir()
    cache.chmod(0o1777)
    words = ["run", "--library", shutil.copy(host.library, folder), "true"]
    status, output = rsrs(host, *words, env={"XDG_CACHE_HOME": host.folder})
    assert status == 125 and "cannot name" in output and not any(cache.iterdir())


@pytest.mark.parametrize(
    "words", ["@", "run --@", "run --log @ true", "run --only @ true", "doctor --port @", "stat @"]
)
def test_usage_errors_escape_the_command_line(host, words):
    status, output = rsrs(host, *words.replace("@", "\x1b[2J").split(), env={"CLICOLOR_FORCE": 1})
    assert status == 2 and r"\u{1b}[2J" in output and "\x1b[2J" not in output, output


def test_each_setting_of_the_manual_has_a_flag(host):
    documented = set(re.findall(r"`(RSRS_\w+)`", (ROOT / "docs" / "settings.md").read_text()))
    assert set(re.findall(r"\[(RSRS_\w+)\]", rsrs(host, "run", "--help")[1])) == documented
    flags = ["--transports", "shm", "--spin-us=0", "--except", "22,sshd", "--config-dir", "here"]
    _, output = rsrs(host, "run", *flags, "env", env={"RSRS_SPIN_US": 9, "RSRS_GATE": "shared"})
    assert set(re.findall(r"^RSRS_.*", output, re.MULTILINE)) == {
        "RSRS_TRANSPORTS=shm",
        "RSRS_SPIN_US=0",
        "RSRS_EXCEPT=22,sshd",
        f"RSRS_CONFIG_DIR={host.folder}/here",
        "RSRS_GATE=shared",
    }


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "required"),
        (["--gate", "never", "true"], 2, "expected always or shared"),
        (["--only", "80,70000", "true"], 2, "expected a port"),
        (["--no-such-flag", "true"], 2, "unexpected argument"),
        (["--library", "absent.so", "true"], 125, "absent.so: No such file"),
        (["/etc/passwd"], 126, "Permission denied"),
        (["absent\x1b[2J"], 127, r"cannot run absent\u{1b}[2J"),
    ],
)
def test_failures(host, words, status, message):
    actual, output = rsrs(host, "run", *words)
    assert actual == status and message in output, output


def test_tool_without_its_library(host):
    alone = host.start([shutil.copy(tool(host), host.folder), "run", "true"])
    assert alone.wait() == 125 and "--library" in alone.output


GO_SECTION = '__attribute__((section(".go.buildinfo"), used)) char info[32] = "Go buildinf:";'


@pytest.mark.parametrize(
    ("source", "options", "mode", "warning"),
    [
        ("", [], 0o755, None),
        ("", ["-static"], 0o755, "statically linked"),
        ("", ["-static-pie"], 0o755, "statically linked"),
        ("", [], 0o4755, "set-uid"),
        ("", [], 0o2755, "set-gid"),
        (GO_SECTION, [], 0o755, "Go program"),
    ],
)
def test_warns_and_runs_all_the_same(host, source, options, mode, warning):
    source = host.write("program.c", source + "int main(void) { return 3; }")
    host.run(["gcc", source, "-o", "program", *options])
    (host.folder / "program").chmod(mode)
    script = host.write("script", f"#! {host.folder}/program -x\n", 0o755)
    for name in "program", script:
        status, output = rsrs(host, "run", name, env={"PATH": f"/nowhere:{host.folder}"})
        expected = f"rsrs: warning: {host.folder}/program is .*{warning}.*\n" if warning else ""
        assert status == 3 and re.fullmatch(expected, output), output


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples(host, command):
    status, output = rsrs(host, *command.split(), "--help")
    assert status == 0 and f"rsrs {command}" in output.split("Examples:")[1]
    assert "\x1b" not in output and "probe" not in output


def test_bash_completes(host):
    script = f"""source <({tool(host)} completions bash)
        try() {{ COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _rsrs rsrs "${{@: -1}}" "${{@: -2:1}}"
                 echo "${{COMPREPLY[@]}}"; }}
        try rsrs p; try rsrs stat --pro; try rsrs run --tra
        try rsrs off --a; try rsrs advise --ou"""
    completed = host.run(["bash", "-c", script]).split()
    assert completed == ["ping", "--prometheus", "--transports", "--all", "--output"]


def test_tool_has_no_hooks_and_library_none_of_the_tool(host):
    assert not host.run(["nm", "-D", "--defined-only", "-j", tool(host)]).split()
    assert not re.search("clap|serde|hdrhistogram", host.run(["nm", host.library]))
