import array

import numpy as np
from tqdm import tqdm

np.random.seed(1)
np.set_printoptions(precision=2)
generator = np.random.default_rng(2)
grid = np.asfortranarray(np.zeros((4, 5)))
inner, flipped, as_integers = grid[1:-1, 1:-1], grid[::-1].T, grid[:, 0].view(np.int64)
windows = np.lib.stride_tricks.sliding_window_view(grid[0], 2)
buffer, numbers = bytearray(16), array.array("d", [0, 0])
on_buffer, on_numbers, view = np.frombuffer(buffer), np.frombuffer(numbers), memoryview(buffer)[8:]
table = np.zeros(3, [("x", "f8"), ("name", "U3")])
row, column = table[1], table["x"]
objects = np.array([[], None, grid], dtype=object)
tail = objects[:2]
masked = np.ma.masked_less(np.arange(4.0), 1)
dates = np.arange(3).astype("datetime64[D]")[1:]
history = [np.float64(i) for i in range(20)]
with np.errstate(divide="raise"):
    for (i, j), value in tqdm(np.ndenumerate(np.ones((2, 3)))):
        inner += generator.random(inner.shape) + np.random.rand()
        flipped[0, -1] += value
        on_buffer[1] = on_numbers[1] = i + j
        row["x"] += 1
        tail[1] = j
        objects[0].append(i)
        masked[1:][0] += 1
        print(
            grid.sum(), as_integers[0], windows[0], bytes(view), numbers, column, objects[:2], masked, dates
        )
        print(np.geterr()["divide"], inner.base is grid, objects[2] is grid, grid.flags.f_contiguous)
print(np.geterr()["divide"], windows.flags.writeable, type(history[3]), grid.flags.owndata)
