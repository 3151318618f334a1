"""scripts/install and scripts/package, and the ways of loading an installed library."""

import os
import re
import shlex
from pathlib import Path

import pytest

from support.host import wait_until
from support.project import ROOT
from support.tool import stat

INSTALL = [ROOT / "scripts" / "install", "--no-build"]


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def check_redis(host, prefix):
    rsrs, port = prefix / "bin" / "rsrs", host.free_port()
    server = host.serve([rsrs, "run", "redis-server", "--bind", host.address, "--port", port], port)
    assert re.search(rf"{prefix}/lib/.*librsrs.so.0\n", host.read(f"/proc/{server.pid}/maps"))
    host.start([rsrs, "run", "redis-benchmark", "-p", port, "-c", 1, "-l", "-t", "get", "-q"])

    def is_fast():
        return any(
            r["path"] == "shm" and r["shm_sent"] for r in stat(host, server.pid, command=[rsrs])
        )

    wait_until(is_fast, "a connection on shared memory")


def check_manual(host, prefix):
    for page, text in [
        ("rsrs", "rsrs-stat(1)"),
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


@pytest.mark.parametrize("words", [["--prefix"], ["--prefix", "a:b"], ["--libdir", ".."], ["-x"]])
def test_bad_arguments_install_nothing(host, words):
    assert host.start([*INSTALL, *words], {"DESTDIR": "stage"}).wait() == 2
    assert not (host.folder / "stage").exists()


def test_package(host):
    package = host.run([ROOT / "scripts" / "package", "--no-build", "."]).strip()
    oldest = re.search(r"libc6 \(>= ([\d.]+)\)", host.run(["dpkg-deb", "-f", package, "Depends"]))[
        1
    ]
    assert f"glibc {oldest} or later" in (ROOT / "README.md").read_text()
    host.run(["dpkg-deb", "-x", package, "root"])
    prefix, libdir = host.folder / "root" / "usr", f"lib/{os.uname().machine}-linux-gnu"
    env = {"PKG_CONFIG_PATH": prefix / libdir / "pkgconfig", "LD_LIBRARY_PATH": prefix / libdir}
    check_examples(host, prefix, env | {"PKG_CONFIG_SYSROOT_DIR": prefix.parent})
    check_manual(host, prefix)
    check_redis(host, prefix)


def test_library_in_ld_so_preload(guest):
    """In a guest, and there in a mount namespace whose /etc ends with it."""
    port = guest.free_port()
    script = f"""set -e
        {shlex.join(map(str, INSTALL))} --prefix prefix >/dev/null
        mkdir layers; mount -t tmpfs tmpfs layers; mkdir layers/data layers/work
        mount -t overlay -o lowerdir=/etc,upperdir=layers/data,workdir=layers/work overlay /etc
        echo $PWD/prefix/lib/librsrs.so.0 >/etc/ld.so.preload
        redis-server --bind 127.0.0.1 --port {port} --save '' >/dev/null &
        trap "kill $!" EXIT
        until redis-cli -p {port} ping >/dev/null 2>&1; do sleep 0.1; done
        RSRS_LOG=info redis-cli -p {port} -r 1000 ping | sort | uniq -c
        prefix/bin/rsrs run sh -c 'grep -c "r-xp.*librsrs" /proc/$$/maps'
        su nobody -s /bin/sh -c 'id -un'"""
    output = guest.run(["unshare", "-m", "bash", "-c", script])
    assert re.search(r"path=shm .*shm_sent=[1-9]", output), output
    assert output.split()[-4:] == ["1000", "PONG", "1", "nobody"], output
