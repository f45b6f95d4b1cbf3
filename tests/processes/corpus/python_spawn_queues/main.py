"""Spawned workers take tasks from a queue, and count them in a shared value."""

import math, multiprocessing, time


def work(tasks, results, done):
    for n in iter(tasks.get, None):
        area = math.fsum(math.sin(n * i / 1e5) ** 2 for i in range(100000)) / 1e5
        time.sleep(0.035)
        with done.get_lock():
            done.value += 1
        results.put((n, area))


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    tasks, results, done = context.Queue(), context.Queue(), context.Value("i", 0)
    workers = [context.Process(target=work, args=(tasks, results, done)) for _ in range(2)]
    for w in workers:
        w.start()
    for n in range(0, 70, 2):
        tasks.put(n)
        tasks.put(n + 1)
        print(sorted([results.get(), results.get()]), done.value, flush=True)
    for w in workers:
        tasks.put(None)
    for w in workers:
        w.join()
    print("exit codes", [w.exitcode for w in workers])
