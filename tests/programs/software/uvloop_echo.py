"""An echo server and its client on uvloop: uvloop_echo.py server|client ADDRESS PORT [ROUNDS]."""

import asyncio
import sys
import time

import uvloop

CONNECTIONS = 4


async def echo(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()


async def server(address, port):
    await (await asyncio.start_server(echo, address, port)).serve_forever()


async def converse(address, port, name, rounds):
    reader, writer = await asyncio.open_connection(address, port)
    for number in range(rounds):
        message = b"%d:%d;" % (name, number) * 20
        writer.write(message)
        assert await reader.readexactly(len(message)) == message
    writer.close()
    await writer.wait_closed()


async def client(address, port, rounds):
    start = time.monotonic()
    await asyncio.gather(*(converse(address, port, name, rounds) for name in range(CONNECTIONS)))
    print(f"verified {CONNECTIONS * rounds / (time.monotonic() - start)} a second")


uvloop.run({"server": server, "client": client}[sys.argv[1]](sys.argv[2], *map(int, sys.argv[3:])))
