"""A simulation appends compressed frames to an HDF5 file that stays open, and reads older ones back."""

import h5py, numpy as np

field = np.random.default_rng(3).random((200, 200))
with h5py.File("frames.h5", "w") as f:
    frames = f.create_dataset(
        "frames", (0, 200, 200), "f4", maxshape=(None, 200, 200), chunks=(1, 200, 200), compression="gzip"
    )
    for step in range(40):
        for _ in range(70):
            field += 0.01 * (np.roll(field, 1, 0) + np.roll(field, 1, 1) - 2 * field)
        frames.resize(step + 1, axis=0)
        frames[step] = field
        frames.attrs["steps"] = step
        if step % 7 == 0:
            f.flush()
        print(step, field.std(), frames[step // 2].max(), flush=True)
