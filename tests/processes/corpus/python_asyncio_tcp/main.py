"""Clients ask a server on loopback for digests. Two connections last, and one is made anew in each round."""

import asyncio, hashlib


async def serve(reader, writer):
    digest = b""
    while line := await reader.readline():
        digest = hashlib.pbkdf2_hmac("sha256", line, digest, 5000)
        await asyncio.sleep(0.04)
        writer.write(digest.hex()[:16].encode() + b"\n")
        await writer.drain()
    writer.close()


async def ask(connection, question):
    reader, writer = connection
    writer.write(question.encode() * 2000 + b"\n")
    return (await asyncio.wait_for(reader.readline(), 3600)).decode().strip()


async def hang_up(connection):
    reader, writer = connection
    writer.write_eof()
    await reader.read()
    writer.close()


async def main():
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        address = server.sockets[0].getsockname()
        lasting = [await asyncio.open_connection(*address) for _ in range(2)]
        for n in range(40):
            fresh = await asyncio.open_connection(*address)
            answers = await asyncio.gather(*(ask(c, f"{n}/{i}") for i, c in enumerate([*lasting, fresh])))
            print(n, *answers, flush=True)
            await hang_up(fresh)
        for connection in lasting:
            await hang_up(connection)


asyncio.run(main())
