"""Workers from the default fork server update a shareable list and a manager's dictionary."""

import multiprocessing, time
from multiprocessing.managers import SharedMemoryManager


def advance(states, history, slot, step):
    x = states[slot]
    for _ in range(100000):
        x = x * 48271 % 2147483647
    time.sleep(0.03)
    states[slot] = history[step, slot] = x


if __name__ == "__main__":
    with (
        SharedMemoryManager() as memory,
        multiprocessing.Manager() as manager,
        multiprocessing.Pool(2) as pool,
    ):
        states, history = memory.ShareableList([1, 2]), manager.dict()
        for step in range(35):
            pool.starmap(advance, [(states, history, slot, step) for slot in (0, 1)])
            print(step, list(states), sum(history.values()), flush=True)
