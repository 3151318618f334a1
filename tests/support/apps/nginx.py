"""nginx, and wrk to load it."""

import re

from ..ends import End, Server
from .result import Result, number

SMALL_REPLY = "a small reply"
MICROSECONDS = {"us": 1, "ms": 1e3, "s": 1e6}


def serve(end: End, workers: int, upstream: Server | None = None) -> Server:
    """Serves SMALL_REPLY at /small, `upstream` at /application, and the host's folder."""
    port, folder = end.host.free_port(), end.host.folder
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {folder}/nginx-temporary;" for kind in kinds)
    pool = location = ""
    if upstream:
        pool = f"""upstream application {{
            server {upstream.address}:{upstream.port}; keepalive 16; keepalive_requests 1000000000;
        }}"""
        location = """location = /application {
            proxy_pass http://application; proxy_http_version 1.1; proxy_set_header Connection "";
        }"""
    config = end.host.write(
        "nginx.conf",
        f"""
        daemon off;
        worker_processes {workers};
        pid {folder}/nginx.pid;
        error_log stderr notice;
        events {{ }}
        http {{
            {temporary}
            access_log off;
            sendfile on;
            keepalive_requests 1000000000;
            {pool}
            server {{
                listen {end.host.address}:{port};
                root {folder};
                location = /small {{ return 200 "{SMALL_REPLY}"; }}
                {location}
            }}
        }}
        """,
    )
    server = end.serve(["nginx", "-e", "stderr", "-p", folder, "-c", config], port)
    server.process.wait_for_output("start worker processes")
    return server


def url(server: Server, name: str) -> str:
    return f"http://{server.address}:{server.port}/{name}"


def curl_command(*words: object) -> list[object]:
    return ["curl", "--disable", "--silent", "--show-error", "--fail", "--noproxy", "*", *words]


def wrk_command(server: Server, name: str, connections: int, seconds: int) -> list[object]:
    options = ["-t1", f"-c{connections}", f"-d{seconds}", "--timeout", 60, "--latency"]
    return ["wrk", *options, url(server, name)]


def wrk_result(output: str, lost_connections: int = 0) -> Result:
    errors = re.search(r"Socket errors: (.*)", output)
    lost = sum(map(int, re.findall(r"\d+", errors[1]))) if errors else 0
    assert lost <= lost_connections and "Non-2xx" not in output, output
    latency = {
        percent: float(value) * MICROSECONDS[unit]
        for percent, value, unit in re.findall(r"(\d+)% +([\d.]+)(us|ms|s)\b", output)
    }
    requests = number(r"(\d+) requests in", output)
    assert requests > 0, output
    return Result(
        requests, number(r"Requests/sec: +([\d.]+)", output), latency["50"], latency["99"]
    )
