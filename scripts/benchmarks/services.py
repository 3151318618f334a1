"""Starts the servers that the rows load, on TCP or on Unix sockets."""

import getpass
import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from support.apps import nginx, postgres
from support.ends import End
from support.host import Process

from .rig import Rig, family


@dataclass(frozen=True)
class Service:
    """Where a client connects, and the processes that work for it."""

    processes: list[Process]
    port: int
    # A Unix socket to use in place of the port.
    path: Path | None = None
    address: str = "127.0.0.1"

    @property
    def redis_options(self) -> list[object]:
        return ["-s", self.path] if self.path else ["-h", self.address, "-p", self.port]


def redis(rig: Rig, end: End, unix: bool, address: str = "127.0.0.1") -> Service:
    """Holds the key that redis-benchmark asks for."""
    port = end.host.free_port()
    path = end.host.folder / "redis.sock" if unix else None
    command = ["redis-server", "--bind", address, "--port", port, "--protected-mode", "no"]
    process = end.start([*command, "--save", "", *(["--unixsocket", path] if unix else [])])
    process.wait_for_output("Ready to accept connections")
    assert "cannot be preloaded" not in process.output, process.describe()
    service = Service([process], port, path, address)
    store = ["redis-cli", *service.redis_options, "set", "key:__rand_int__", "value"]
    assert replace(end, preload=None).run(store).strip() == "OK"
    return service


def haproxy(rig: Rig, end: End, unix: bool) -> Service:
    """In TCP mode before redis, with its default of a thread for each core."""
    back, port = redis(rig, end, unix), end.host.free_port()
    path = end.host.folder / "haproxy.sock" if unix else None
    config = f"""
        global
            maxconn 400
        defaults
            mode tcp
            timeout connect 10s
            timeout client 60s
            timeout server 60s
        listen redis
            {f"bind {path}" if unix else ""}
            bind {back.address}:{port}
            server redis {back.path or f"{back.address}:{back.port}"}
    """
    file = end.host.write("haproxy.cfg", config.rstrip() + "\n")
    front = end.serve(["haproxy", "-db", "-f", file], port)
    return Service([front.process, *back.processes], port, path)


def _nginx(end: End, name: str, upstream: str, server: str) -> Service:
    port, folder, workers = end.host.free_port(), end.host.folder, 2
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {folder}/nginx-temporary;" for kind in kinds)
    config = f"""
        daemon off;
        worker_processes {workers};
        pid {folder}/{name}.pid;
        error_log stderr;
        events {{ }}
        http {{
            {temporary}
            access_log off;
            keepalive_requests 1000000000;
            {upstream}
            server {{ listen {end.host.address}:{port}; {server} }}
        }}
    """
    file = end.host.write(f"{name}.conf", config)
    process = end.serve(["nginx", "-e", "stderr", "-p", folder, "-c", file], port).process
    process.wait_until(lambda: len(family(process.pid)) > workers, "the workers")
    return Service([process], port)


def nginx_proxy(rig: Rig, end: End, unix: bool) -> Service:
    """Only the hop behind the proxy can be a Unix socket, because wrk has none."""
    path = f"unix:{end.host.folder}/nginx.sock"
    reply = f'return 200 "{nginx.SMALL_REPLY}";'
    back = _nginx(end, "back", "", f"listen {path}; {reply}" if unix else reply)
    target = path if unix else f"{back.address}:{back.port}"
    front = _nginx(
        end,
        "front",
        f"upstream back {{ server {target}; keepalive 64; keepalive_requests 1000000000; }}",
        "location / { proxy_pass http://back; proxy_http_version 1.1;"
        ' proxy_set_header Connection ""; }',
    )
    return Service(front.processes + back.processes, front.port)


def memcached(rig: Rig, end: End, unix: bool) -> Service:
    """Holds the key that load.c asks for."""
    port, path = end.host.free_port(), end.host.folder / "memcached.sock"
    place: list[object] = ["-s", path] if unix else ["-l", end.host.address, "-p", port, "-U", 0]
    process = end.start(["memcached", *place, "-t", 4, "-m", 1024, "-u", getpass.getuser()])
    address = str(path) if unix else (end.host.address, port)

    def stored() -> bool:
        with socket.socket(socket.AF_UNIX if unix else socket.AF_INET) as client:
            client.settimeout(10)
            if client.connect_ex(address):
                return False
            client.sendall(b"set key 0 0 5\r\nvalue\r\n")
            return client.recv(100) == b"STORED\r\n"

    process.wait_until(stored, "a stored key")
    return Service([process], port, path if unix else None)


def postgresql(rig: Rig, end: End, unix: bool) -> Service:
    """A new server on the run's one cluster."""
    data = rig.once(
        "cluster", lambda: postgres.create_with_tables(rig.stack.enter_context(rig.host()))
    )
    server = postgres.start(end, data, os.fspath(data) if unix else "")
    return Service([server.process], server.port, data if unix else None)
