"""Each way of installing, and the ways of loading an installed library."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support.host import wait_until
from support.project import ROOT
from support.tool import as_user, stat

INSTALL = [ROOT / "scripts" / "install", "--no-build"]


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def check_redis(host, prefix):
    rsrs, port = prefix / "bin" / "rsrs", host.free_port()
    server = host.serve([rsrs, "run", "redis-server", "--bind", host.address, "--port", port], port)
    assert re.search(rf"{prefix}/.*/librsrs.so.0\n", host.read(f"/proc/{server.pid}/maps"))
    client = host.start(
        [rsrs, "run", "redis-benchmark", "-p", port, "-c", 1, "-l", "-t", "get", "-q"]
    )

    def is_fast():
        return any(
            r["path"] == "shm" and r["shm_sent"] for r in stat(host, server.pid, command=[rsrs])
        )

    wait_until(is_fast, "a connection on shared memory")
    client.stop()
    assert "/$PLATFORM" in host.run([rsrs, "run", "sh", "-c", "echo $LD_PRELOAD $LD_LIBRARY_PATH"])


def check_manual(host, prefix):
    for page, text in [
        ("rsrs", "rsrs-stat(1)"),
        ("rsrs.3", "rsrs_socket_info"),
        ("rsrs-stat", "not-busy"),
        ("rsrs-run", "RSRS_ONLY"),
        ("rsrs-advise", "--output"),
        ("rsrs-off", "--all"),
        ("rsrs-on", "--all"),
    ]:
        env = {"MANPATH": prefix / "share" / "man", "MANWIDTH": 200, "MANOPT": "--warnings"}
        output = host.run(["man", page], env)
        assert text in output and "EXAMPLES" in output and "warning:" not in output, output


def check_examples(host, prefix, env):
    flags = shlex.split(host.run(["pkg-config", "--cflags", "--libs", "rsrs"], env))
    for role in "server", "client":
        host.run(["gcc", prefix / f"share/doc/rsrs/examples/echo_{role}.c", "-o", role, *flags])
    assert "[librsrs.so.0]" in host.run(["readelf", "-d", "client"])
    port = host.free_port()
    host.serve(["./server", host.address, port], port, env)
    assert "over shared memory" in host.run(["./client", host.address, port], env)


@pytest.mark.parametrize("name", ["prefix", "my prefix"])
def test_install_use_and_uninstall(host, name):
    prefix = host.folder / name
    (prefix / "bin").mkdir(parents=True)
    (prefix / "bin" / "neighbour").touch()
    for _ in range(2):
        host.run([*INSTALL, "--prefix", name])
    assert "share/bash-completion/completions/rsrs" in files(prefix)
    check_examples(host, prefix, {"PKG_CONFIG_PATH": prefix / "lib" / "pkgconfig"})
    check_manual(host, prefix)
    check_redis(host, prefix)
    host.run([*INSTALL, f"--prefix={prefix}/", "--uninstall"])
    assert files(prefix) == {"bin/neighbour"}


def test_destdir_stays_out_of_the_files(host):
    stage, env = host.folder / "stage", {"DESTDIR": "stage"}
    host.run([*INSTALL, "--prefix", "/opt/rsrs"], env)
    assert all(name.startswith("opt/rsrs/") for name in files(stage))
    assert host.read("stage/opt/rsrs/lib/pkgconfig/rsrs.pc").startswith("prefix=/opt/rsrs\n")
    assert (stage / "opt/rsrs/lib/librsrs.so").readlink() == Path("librsrs.so.0")

    (stage / "etc").mkdir()
    host.write("stage/etc/ld.so.preload", "/opt/rsrs/lib/librsrs.so.0\n")
    refused = host.start([*INSTALL, "--prefix", "/opt/rsrs", "--uninstall"], env)
    assert refused.wait() == 1 and "ld.so.preload" in refused.output


@pytest.mark.parametrize(
    "words", [["--prefix"], ["--prefix", "a:b"], ["--prefix", "a'b"], ["--libdir", ".."], ["-x"]]
)
def test_bad_arguments_install_nothing(host, words):
    assert host.start([*INSTALL, *words], {"DESTDIR": "stage"}).wait() == 2
    assert not (host.folder / "stage").exists()


def check_package(host, package):
    host.run(["dpkg-deb", "-x", package, "root"])
    prefix, libdir = host.folder / "root" / "usr", f"lib/{os.uname().machine}-linux-gnu"
    env = {"PKG_CONFIG_PATH": prefix / libdir / "pkgconfig", "LD_LIBRARY_PATH": prefix / libdir}
    check_examples(host, prefix, env | {"PKG_CONFIG_SYSROOT_DIR": prefix.parent})
    check_manual(host, prefix)
    check_redis(host, prefix)


def test_package(host):
    check_package(host, host.run([ROOT / "scripts" / "package", "--no-build", "."]).strip())


@pytest.mark.full
def test_release_files(host):
    dist = ROOT / "target" / "dist"
    # The build needs the user's own environment, which names the toolchain and the registries.
    subprocess.run([ROOT / "scripts" / "dist"], check=True)
    checked = host.run(["env", "-C", dist, "sha256sum", "--check", "SHA256SUMS"])
    assert checked.count(": OK") == len(files(dist)) - 1 == 4
    for package in dist.glob("*.deb"):
        assert "libc6 (>= 2.17)" in host.run(["dpkg-deb", "-f", package, "Depends"])
        # Start-up writes to the symbol table, which must not make code writable.
        host.run(["dpkg-deb", "-x", package, package.stem])
        (library,) = (host.folder / package.stem).glob("usr/lib/*/rsrs/librsrs.so.0")
        segments = host.run(["readelf", "--segments", "--wide", library]).splitlines()
        (with_symbols,) = (line.split() for line in segments if ".dynsym" in line)
        assert ".text" not in with_symbols
    architecture = host.run(["dpkg", "--print-architecture"]).strip()
    check_package(host, next(dist.glob(f"*_{architecture}.deb")))

    archive, prefix = next(dist.glob(f"*-{os.uname().machine}-*")), host.folder / "any where"
    prefix.mkdir()
    host.run(["tar", "-xf", archive, "-C", prefix, "--strip-components=1"])
    check_examples(host, prefix, {"PKG_CONFIG_PATH": prefix / "lib" / "pkgconfig"})
    check_manual(host, prefix)
    check_redis(host, prefix)


@pytest.fixture(scope="module")
def tool_from_cargo(tmp_path_factory):
    """What `cargo install --git` makes of the working tree. Nothing else of that build is left."""
    folder = tmp_path_factory.mktemp("cargo")
    source, home = folder / "source", folder / "home"
    for name in "src", "crates", "docs":
        shutil.copytree(ROOT / name, source / name)
    for name in "Cargo.toml", "Cargo.lock", "build.rs":
        shutil.copy(ROOT / name, source)
    home.mkdir()
    usual = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    for entry in [usual / "registry", *usual.glob("config*")]:
        (home / entry.name).symlink_to(entry)
    script = """git init -q && git add . && git -c user.name=test -c user.email=test commit -qm all
        cargo install --quiet --locked --git "file://$PWD" rsrs --root .."""
    quick = {"LTO": "off", "OPT_LEVEL": "0", "CODEGEN_UNITS": "16", "DEBUG": "0"}
    env = {f"CARGO_PROFILE_RELEASE_{name}": value for name, value in quick.items()}
    env["CARGO_HOME"] = str(home)
    subprocess.run(["sh", "-ec", script], cwd=source, env=os.environ | env, check=True)
    shutil.rmtree(source)
    shutil.rmtree(home)
    return folder / "bin" / "rsrs"


def place(host, tool):
    (host.folder / "bin").mkdir()
    host.folder.chmod(0o755)
    return shutil.copy(tool, host.folder / "bin")


@pytest.mark.full
def test_cargo_install(host, tool_from_cargo):
    rsrs = place(host, tool_from_cargo)
    first_runs = [host.start([rsrs, "run", "true"]) for _ in range(8)]
    assert {(run.wait(), run.output) for run in first_runs} == {(0, "")}
    assert sorted(os.listdir(host.folder / "bin")) == [".rsrs-library", "rsrs"]
    host.write("bin/.rsrs-library/librsrs.so.0", "of an earlier release")
    check_redis(host, host.folder)


@pytest.mark.full
@pytest.mark.root
def test_unpacked_library_is_out_of_other_users_reach(host, tool_from_cargo):
    rsrs, (user, other) = place(host, tool_from_cargo), (4001, 4002)
    beside, home = host.folder / "bin" / ".rsrs-library", host.folder / "home"
    home.mkdir()
    os.chown(home, user, user)

    def run():
        command = [*as_user(user), rsrs, "run", "printenv", "LD_PRELOAD"]
        process = host.start(command, {"HOME": home, "XDG_CACHE_HOME": ""})
        return process.wait(), process.output

    # The user cannot write beside the tool.
    status, cached = run()
    assert status == 0 and cached.startswith(f"{home}/.cache/rsrs/"), cached
    # Everybody can, and another user was first.
    beside.parent.chmod(0o1777)
    beside.mkdir()
    beside.chmod(0o777)
    os.chown(beside, other, other)
    assert run() == (0, cached) and not files(beside)
    home.chmod(0o777)
    status, output = run()
    assert status == 125 and f"other users can change {home})" in output, output


@pytest.mark.full
def test_library_in_ld_so_preload(guest):
    """In a guest, and there in a mount namespace whose /etc ends with it."""
    port = guest.free_port()
    script = f"""set -e
        {shlex.join(map(str, INSTALL))} --prefix prefix >/dev/null
        mkdir layers; mount -t tmpfs tmpfs layers; mkdir layers/data layers/work
        mount -t overlay -o lowerdir=/etc,upperdir=layers/data,workdir=layers/work overlay /etc
        echo $PWD/'prefix/lib/rsrs/$PLATFORM/librsrs.so.0' >/etc/ld.so.preload
        redis-server --bind 127.0.0.1 --port {port} --save '' >/dev/null &
        trap "kill $!" EXIT
        until redis-cli -p {port} ping >/dev/null 2>&1; do sleep 0.1; done
        RSRS_LOG=info redis-cli -p {port} -r 1000 ping | sort | uniq -c
        prefix/bin/rsrs run sh -c 'grep -c "r-xp.*librsrs" /proc/$$/maps'
        su nobody -s /bin/sh -c 'id -un'"""
    output = guest.run(["unshare", "-m", "bash", "-c", script])
    assert re.search(r"path=shm .*shm_sent=[1-9]", output), output
    assert output.split()[-4:] == ["1000", "PONG", "1", "nobody"], output
