"""Threads pass blocks along a chain of bounded queues."""

import hashlib, queue, random, threading, zlib

raw, packed = queue.Queue(2), queue.Queue(2)


def produce():
    rng = random.Random(1)
    for _ in range(40):
        raw.put(bytes(int(rng.gauss(128, 9)) for _ in range(70000)))
    raw.put(None)


def compress():
    while block := raw.get(timeout=3600):
        packed.put(zlib.compress(block, 9))
    packed.put(None)


watchdog = threading.Timer(3600, print, ["too slow"])
threads = [threading.Thread(target=produce), threading.Thread(target=compress), watchdog]
for t in threads:
    t.start()
with open("blocks.bin", "wb") as out:
    for i, block in enumerate(iter(packed.get, None)):
        out.write(block)
        print("block", i, hashlib.md5(block).hexdigest(), flush=True)
watchdog.cancel()
for t in threads:
    t.join()
