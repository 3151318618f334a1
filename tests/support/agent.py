"""The primitive operations of a host: called in place locally, and over a serial port in a guest.

Run as a program, it answers one JSON request a line on the device named by its argument.
It imports only the standard library, and little of that, because a guest starts it slowly.
"""

import contextlib
import glob
import json
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time

# Below the kernel's ephemeral range, so that no outgoing connection takes a port that we chose.
PORTS = range(20000, 32000)
TCP_LISTEN = "0A"


class Agent:
    def __init__(self) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._ports = iter(random.sample(PORTS, len(PORTS)))

    def spawn(self, argv: list[str], env: dict[str, str], cwd: str, output: str) -> int:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name != "LD_PRELOAD" and not name.startswith("RSRS_")
        }
        inherited["PATH"] = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
        with open(output, "ab") as file:
            child = subprocess.Popen(
                argv,
                env=inherited | env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._children[child.pid] = child
        return child.pid

    def wait(self, pid: int, timeout: float) -> int | None:
        """The exit status, minus the fatal signal, or None. The pid stays ours until `reap`."""
        handle = os.pidfd_open(pid)
        try:
            poller = select.poll()
            poller.register(handle, select.POLLIN)
            poller.poll(timeout * 1000)
        finally:
            os.close(handle)
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if end is None:
            return None
        return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status

    def signal(self, pid: int, number: int) -> None:
        os.kill(self._children[pid].pid, number)

    def reap(self, pid: int) -> None:
        """Ends what is left of the process and of its group."""
        child = self._children.pop(pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        child.wait()

    def cpu_seconds(self, pid: int) -> float:
        """The CPU time so far of a process, even one that has ended, and of its descendants."""
        process_clock = ~pid << 3 | 2  # As clock_getcpuclockid(3) computes it.
        while True:
            reaped, living = self._reaped_cpu_seconds(pid), 0.0
            for children in glob.glob(f"/proc/{pid}/task/*/children"):
                with contextlib.suppress(OSError):
                    living += sum(map(self.cpu_seconds, map(int, self.read(children).split())))
            # A child that was reaped meanwhile would be in neither sum, or in both.
            if reaped == self._reaped_cpu_seconds(pid):
                return time.clock_gettime(process_clock) + reaped + living

    def _reaped_cpu_seconds(self, pid: int) -> float:
        user, system = self.read(f"/proc/{pid}/stat").rsplit(")")[-1].split()[13:15]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def read(self, path: str) -> str:
        with open(path, errors="replace") as file:
            return file.read()

    def write(self, path: str, text: str, mode: int) -> None:
        with open(path, "w") as file:
            file.write(text)
        os.chmod(path, mode)

    def make_folder(self) -> str:
        """A scratch folder that servers can still enter after they have dropped root."""
        path = tempfile.mkdtemp(prefix="rsrs-")
        os.chmod(path, 0o755)
        return path

    def remove_folder(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)

    def free_port(self) -> int:
        for port in self._ports:
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind(("", port))
                return port
        raise OSError("no free port is left")

    def listens_on_tcp(self, port: int) -> bool:
        """Looks without connecting: some servers serve one connection only."""
        for table in glob.glob("/proc/net/tcp*"):
            with open(table) as file:
                next(file)
                for _, local, _, state, *_ in map(str.split, file):
                    if state != TCP_LISTEN:
                        break  # The kernel lists listeners first.
                    if local.endswith(f":{port:04X}"):
                        return True
        return False

    def listens_on_rdma(self, port: int) -> bool:
        tool = shutil.which("rdma") or "/usr/sbin/rdma"
        ids = subprocess.check_output([tool, "resource", "show", "cm_id"], text=True)
        return any("LISTEN" in line and f":{port} " in f"{line} " for line in ids.splitlines())

    def counters(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for path in glob.glob("/sys/class/infiniband/*/ports/*/*counters/*"):
            name = os.path.basename(path)
            with contextlib.suppress(OSError, ValueError):
                totals[name] = totals.get(name, 0) + int(self.read(path))
        return totals


def serve(device: str) -> None:
    agent = Agent()
    port = os.open(device, os.O_RDWR)
    with open(port) as requests, open(port, "w", closefd=False) as replies:
        print(json.dumps({"result": "ready"}), file=replies, flush=True)
        for line in requests:
            method, *arguments = json.loads(line)
            try:
                reply = {"result": getattr(agent, method)(*arguments)}
            except (OSError, subprocess.SubprocessError) as error:
                reply = {"error": f"{method}{tuple(arguments)}: {error}"}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
