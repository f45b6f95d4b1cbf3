"""Segment nuclei in a time-lapse stack kept on disk."""

import csv
import os
import tempfile

import numpy as np
from scipy import ndimage as ndi

FRAMES, SIZE = 36, 128


def acquire(path):
    rng = np.random.default_rng(61)
    stack = np.memmap(path, dtype=np.uint16, mode="w+", shape=(FRAMES, SIZE, SIZE))
    cells = rng.uniform(10, SIZE - 10, (8, 2))
    for t in range(FRAMES):
        daughters = cells[rng.random(len(cells)) < 0.05]
        cells = np.vstack([cells, daughters])
        cells = np.clip(cells + rng.normal(0, 2, cells.shape), 0, SIZE - 1)
        image = np.zeros((SIZE, SIZE))
        np.add.at(image, tuple(cells.astype(int).T), 4000)
        stack[t] = rng.poisson(ndi.gaussian_filter(image, 2) + 20)
    stack.flush()


def measure(frame):
    smooth = ndi.gaussian_filter(frame.astype(float), 1)
    labels, count = ndi.label(ndi.binary_opening(smooth > 60))
    areas = np.bincount(labels.ravel())[1:]
    return {"count": count, "area": int(areas.sum()), "largest": int(areas.max())}


fd, path = tempfile.mkstemp(suffix=".raw")
os.close(fd)
try:
    acquire(path)
    movie = np.memmap(path, dtype=np.uint16, mode="r").reshape(-1, SIZE, SIZE)
    areas = []
    with open("nuclei.csv", "w", newline="") as f:
        table = csv.DictWriter(f, ["frame", "count", "area", "largest"])
        table.writeheader()
        for t, frame in enumerate(movie):
            row = measure(frame) | {"frame": t}
            table.writerow(row)
            areas.append(row["area"])
finally:
    os.unlink(path)

print("last frame", row)
print(f"doubling time {np.log(2) / np.polyfit(range(FRAMES), np.log(areas), 1)[0]:.4f} frames")
