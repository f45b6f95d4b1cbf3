"""Workers attach to a shared segment by name, and advance a cellular automaton between barriers."""

import hashlib, multiprocessing
from multiprocessing.shared_memory import SharedMemory

N, STEPS = 250000, 40


def work(name, half, barrier):
    for _ in range(STEPS):
        memory = SharedMemory(name)
        old = bytes(memory.buf[:N])
        barrier.wait()
        for i in range(half * N // 2, (half + 1) * N // 2):
            memory.buf[i] = (old[i - 1] ^ (old[i] | old[(i + 1) % N])) + i & 255
        memory.close()
        barrier.wait()


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    memory = SharedMemory(create=True, size=N)
    barrier = context.Barrier(3)
    workers = [context.Process(target=work, args=(memory.name, half, barrier)) for half in (0, 1)]
    for w in workers:
        w.start()
    for step in range(STEPS):
        barrier.wait()
        barrier.wait()
        print("step", step, hashlib.md5(memory.buf[:N]).hexdigest(), flush=True)
    for w in workers:
        w.join()
    memory.close()
    memory.unlink()
