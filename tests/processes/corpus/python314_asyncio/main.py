"""A task group runs commands, and stores their answers in SQLite by way of a server on loopback."""

import asyncio, sqlite3

db = sqlite3.connect("answers.db")
db.execute("create table answers (n, digest)")


async def serve(reader, writer):
    n = int(await reader.readline())
    child = await asyncio.create_subprocess_shell(f"sleep 0.045; seq {n}000 | cksum", stdout=-1)
    writer.write((await child.communicate())[0])
    writer.close()


async def ask(address, n):
    async with asyncio.timeout(3600):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"%d\n" % n)
        answer = await reader.read()
        writer.close()
    return n, await asyncio.to_thread(answer.decode)


async def main():
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        for n in range(1, 61, 2):
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(ask(server.sockets[0].getsockname(), n + i)) for i in (0, 1)]
            rows = [task.result() for task in tasks]
            with db:
                db.executemany("insert into answers values (?, ?)", rows)
            print(rows, flush=True)


asyncio.run(main())
db.close()
