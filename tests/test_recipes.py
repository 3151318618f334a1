"""The recipes of docs/recipes.md, with Debian's own units under a systemd in a guest."""

import json
import re
import shlex

import pytest

from support.project import ROOT
from support.tool import CONTAINER, as_user, tool

RECIPES = (ROOT / "docs" / "recipes.md").read_text()
# Only the three services and empty targets exist, so nothing else starts.
BOOT = """ip link set lo up
    for folder in /run /etc/systemd/system /lib/systemd/system-generators; do
        mount -t tmpfs -o mode=755 none $folder
    done
    mount -t cgroup2 none /sys/fs/cgroup
    for folder in /etc/postgresql /var/lib/postgresql /usr/lib/x86_64-linux-gnu; do
        mkdir -p upper$folder work$folder; chown --reference=$folder upper$folder
        mount -t overlay -o lowerdir=$folder,upperdir=upper$folder,workdir=work$folder none $folder
    done
    cp $LIBRARY /usr/lib/x86_64-linux-gnu/librsrs.so.0
    mkdir /run/units; install -d -o postgres /run/postgresql
    cp /lib/systemd/system/{redis-server,nginx,postgresql@}.service /run/units
    for name in sysinit basic default; do echo '[Unit]' >/run/units/$name.target; done
    exec env container=test SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/units /lib/systemd/systemd"""


class System:
    def __init__(self, host):
        self.host = host
        scratch = "mount -t tmpfs none /mnt; cd /mnt\n"
        boot = [*CONTAINER, "--cgroup", "--uts", "bash", "-ec", scratch + BOOT]
        outer = host.start(boot, {"LIBRARY": host.library})
        children = f"/proc/{outer.pid}/task/{outer.pid}/children"
        outer.wait_until(lambda: host.read(children), "the container")
        self.enter = ["nsenter", "--all", "--target", int(host.read(children))]
        ready = [*self.enter, "test", "-S", "/run/systemd/private"]
        outer.wait_until(lambda: host.start(ready).wait() == 0, "systemd")

    def run(self, script):
        return self.host.run([*self.enter, "bash", "-ec", script])

    def follow(self, heading, number=0):
        """Runs a block of the manual, as root."""
        block = re.findall(r"```sh\n(.*?)```", RECIPES.split(f"## {heading}\n")[1], re.DOTALL)[
            number
        ]
        self.run(block.replace("sudo ", ""))

    def wait_for_server(self, program, arguments, port, is_wanted, prefix=()):
        """Runs the client until the server's end of its connection passes the test."""
        command = shlex.join(
            [*prefix, "env", "LD_PRELOAD=librsrs.so.0", program, *arguments.split()]
        )
        load = self.host.start([*self.enter, "sh", "-c", f"echo $$ >/run/load; exec {command}"])

        def rows():
            listing = json.loads(self.host.run([*self.enter, tool(self.host), "stat", "--json"]))
            return [row for row in listing if row["local"].endswith(f":{port}") and is_wanted(row)]

        found = []
        load.wait_until(lambda: found or found.extend(rows()), "the server's path")
        self.run("kill $(cat /run/load)")
        return found[0]


def is_fast(row):
    return row["path"] == "shm" and row["shm_sent"] > 0 and row["shm_received"] > 0


@pytest.fixture
def system(guest):
    system = System(guest)
    yield system
    guest.run(["kill", "-KILL", system.enter[-1]])


def check_redis(system):
    benchmark, stranger = ("redis-benchmark", "-c 1 -t get -l -q", 6379), as_user(60001)
    system.follow("systemd")
    pid = system.wait_for_server(*benchmark, is_fast)["pid"]
    system.wait_for_server(*benchmark, lambda row: row["reason"] == "untrusted-peer", stranger)
    advice = system.run(f"{tool(system.host)} doctor {pid} || true")
    assert "systemctl edit redis-server.service" in advice and "PrivateUsers=no" in advice
    assert ": off" in system.run(f"{tool(system.host)} off {pid}")
    system.follow("redis", 1)
    system.wait_for_server(*benchmark, is_fast, stranger)


def check_nginx(system):
    system.follow("nginx")
    system.wait_for_server("wrk", "-t1 -c1 -d600 http://127.0.0.1/", 80, is_fast)


def check_postgresql(system):
    system.follow("PostgreSQL")
    psql = "setpriv --reuid=postgres --regid=postgres --clear-groups psql"
    system.run(
        f"""{psql} -c "create role test login password 'test'"; echo 'select 1' >/run/query"""
    )
    arguments = "-h 127.0.0.1 -U test -n -f /run/query -T 600 postgres"
    system.wait_for_server("pgbench", arguments, 5432, is_fast, ["env", "PGPASSWORD=test"])


@pytest.mark.redis
@pytest.mark.in_turns
def test_units(system, full):
    """Only redis's unit has a sandbox, so the others are left to the full run."""
    for check in [check_redis, check_nginx, check_postgresql] if full else [check_redis]:
        check(system)
