"""A parameter server listens on a Unix socket in its folder, and a child process trains against it."""

import asyncio, json, os, socket, sys, time


def train():
    for step in range(45):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect("parameters.sock")
            w = json.loads(connection.makefile().readline())
            gradient = sum(2 * (w * i / 5e4 - 3 * i / 5e4) * i / 5e4 for i in range(50000)) / 5e4
            time.sleep(0.03)
            connection.sendall(json.dumps(gradient).encode())
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
        print("step", step, "weight", w, flush=True)


async def main():
    weights = [0.0]

    async def serve(reader, writer):
        writer.write(f"{weights[-1]}\n".encode())
        gradient = json.loads(await reader.read())
        weights.append(weights[-1] - 0.2 * gradient)
        writer.close()

    async with await asyncio.start_unix_server(serve, "parameters.sock"):
        child = await asyncio.create_subprocess_exec(sys.executable, sys.argv[0], "train", stdout=-1)
        async for line in child.stdout:
            print(line.decode(), end="", flush=True)
        print("the trainer ended with", await child.wait(), weights[-1])
    if os.path.exists("parameters.sock"):
        os.remove("parameters.sock")


train() if sys.argv[1:] else asyncio.run(main())
