"""The totals of a process, which outlast its connections."""

import signal

import pytest

from support.apps import redis
from support.ends import End
from support.host import wait_until
from support.tool import PYTHON, metrics, rsrs, scene, scenes, stage, stat, tool


def total(totals, way):
    return sum(totals[f"{way}_bytes {path}"] for path in ("tcp", "shm", "rdma"))


@pytest.mark.redis
@pytest.mark.parametrize("keeps_alive", [1, 0])
def test_totals_agree_with_a_benchmark_that_has_ended(host, keeps_alive):
    end, requests = End(host, host.preload()), 50_000 if keeps_alive else 2000
    server = redis.serve(end)
    pid = server.process.pid

    def run(count):
        options = ["-t", "ping_inline", "-n", count, "-c", 5 if keeps_alive else 1]
        end.run(redis.benchmark_command(server, *options, "-k", keeps_alive))
        wait_until(lambda: not stat(host, pid), "the last close")
        return metrics(host, pid)

    # Each run begins with the same questions about the server's configuration.
    first, second = run(100), run(100 + requests)
    assert total(second, "received") - 2 * total(first, "received") == requests * len("PING\r\n")
    assert total(second, "sent") - 2 * total(first, "sent") == requests * len("+PONG\r\n")
    assert (second["sent_bytes shm"] > 0) == (second["promotions shm"] > 0) == bool(keeps_alive)


def test_a_child_does_not_count_its_parents_bytes(host):
    staged = scenes(host, stage(host, "child_takes_over"), 2)
    child = next(each for each in staged if each.pid != each.process.pid)
    totals = metrics(host, child.pid)
    assert total(totals, "sent") == total(totals, "received") == 300 * len("ping!ok")


def test_demotions_have_their_reason(host):
    totals = metrics(host, scene(host, "peer_demoted").pid)
    assert totals["promotions shm"] == 2
    assert totals["demotions socket-option"] == totals["demotions peer-on-tcp"] == 1


def test_recalls_and_spinning(host):
    code = """if True:
        import select, signal, socket
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        listener = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(listener.getsockname())
        server = listener.accept()[0]
        def exchange():
            for _ in range(1000):
                client.send(b".")
                server.recv(1)
        exchange()
        select.select([server], [], [], 0.05)
        print("done", flush=True)
        signal.sigwait([signal.SIGUSR1])
        exchange()
        client.send(b"unread")
        signal.pause()"""
    process = host.start([*PYTHON, "-c", code], host.preload(RSRS_SPIN_US=20_000).env)
    process.wait_for_output("done")
    before = metrics(host, process.pid)
    assert before["spin_seconds"] > 0
    process.signal(signal.SIGUSR1)
    wait_until(lambda: metrics(host, process.pid)["recalls"] > before["recalls"], "the recall")


@pytest.mark.parametrize("connect", ["tcp-first", "rdma-first"])
def test_totals_on_rdma(roce, rdma_host, connect):
    staged = scene(rdma_host, "fast", RSRS_TRANSPORTS="rdma", RSRS_CONNECT=connect)
    totals, rows = metrics(rdma_host, staged.pid), stat(rdma_host, staged.pid)
    assert totals["sent_bytes rdma"] == sum(row["rdma_sent"] for row in rows) > 0


@pytest.mark.parametrize("options", ["", "--summary"])
def test_promtool_accepts_them(host, options):
    staged = scene(host, "renamed", b'a"\\\n\xff'.hex())
    rsrs(host, "off", staged.pid)
    for pid in staged.pid, scene(host, "peer_demoted").pid:
        command = (
            f"{tool(host)} stat --prometheus {options} {pid} | tee text | promtool check metrics"
        )
        assert host.run(["bash", "-o", "pipefail", "-c", command]) == ""
        assert "rsrs_process_sent_bytes_total{" in host.read("text")
        assert ("fd=" in host.read("text")) == (not options)
