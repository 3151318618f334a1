"""An echo server, and clients that block: blocking.py ROLE ADDRESS PORT [ROUNDS].

subprocess    sends one "!" early on, at which the server starts a subprocess
pool          forks a multiprocessing.Pool, whose workers hold the socket and never use it
killed-pool   the same, and kills the workers
"""

import multiprocessing
import os
import signal
import socket
import sys
import time

ROLE, TARGET = sys.argv[1], (sys.argv[2], int(sys.argv[3]))
ROUNDS_BEFORE_SUBPROCESS = 500


def serve():
    listener = socket.create_server(TARGET)
    while True:
        with listener.accept()[0] as connection:
            while data := connection.recv(1 << 16):
                connection.sendall(data)


def exchange(connection, message):
    connection.sendall(message)
    assert connection.recv(len(message), socket.MSG_WAITALL) == message


def converse(connection, rounds):
    start = time.monotonic()
    for number in range(rounds):
        if ROLE == "subprocess" and number == ROUNDS_BEFORE_SUBPROCESS:
            exchange(connection, b"!")
        exchange(connection, b"%d;" % number * 20)
    print(f"verified {rounds / (time.monotonic() - start)} a second", flush=True)


def run_client(rounds):
    connection = socket.create_connection(TARGET)
    exchange(connection, b"hello")
    if ROLE != "subprocess":
        pool = multiprocessing.get_context("fork").Pool(2)
        assert pool.map(abs, [-1, -2]) == [1, 2]
    if ROLE == "killed-pool":
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGKILL)
    converse(connection, rounds)
    connection.close()
    # A pool cannot be shut down once a worker has died with the queue's lock, and it replaces them.
    workers = multiprocessing.active_children()
    for worker in workers:
        os.kill(worker.pid, signal.SIGKILL)
    os._exit(0)


if ROLE == "server":
    serve()
else:
    run_client(int(sys.argv[4]))
