"""An asyncio echo server and a client that checks it: echo.py server|client ADDRESS PORT."""

import asyncio
import random
import sys

CONNECTIONS = 4
SIZES = [1, 64, 1000, 4097] * 500 + [1 << 20] * 2


async def echo(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()


async def server(address, port):
    await (await asyncio.start_server(echo, address, port)).serve_forever()


async def check(address, port, generator):
    reader, writer = await asyncio.open_connection(address, port)
    for size in SIZES:
        message = generator.randbytes(size)
        writer.write(message)
        assert await reader.readexactly(size) == message
    writer.write_eof()
    assert await reader.read() == b""
    writer.close()
    await writer.wait_closed()


async def client(address, port):
    await asyncio.gather(*(check(address, port, random.Random(n)) for n in range(CONNECTIONS)))
    print("verified")


asyncio.run({"server": server, "client": client}[sys.argv[1]](sys.argv[2], int(sys.argv[3])))
