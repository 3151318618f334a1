"""Stores and reads back values from threads: memcached_client.py ADDRESS PORT THREADS ROUNDS."""

import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor


def check(seed):
    generator = random.Random(seed)
    with socket.create_connection(sys.argv[1:3]) as server, server.makefile("rb") as replies:
        for number in range(int(sys.argv[4])):
            key = b"key-%d-%d" % (seed, number % 20)
            value = generator.randbytes(generator.choice([1, 100, 100, 3000, 70000]))
            server.sendall(b"set %s 0 0 %d\r\n%s\r\n" % (key, len(value), value))
            assert replies.readline() == b"STORED\r\n"
            server.sendall(b"get %s\r\n" % key)
            expected = b"VALUE %s 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value)
            assert replies.read(len(expected)) == expected


threads = int(sys.argv[3])
with ThreadPoolExecutor(threads) as pool:
    list(pool.map(check, range(threads)))
print("verified")
