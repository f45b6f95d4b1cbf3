"""Dam break in a channel with an uneven bed."""

import os

import matplotlib
import numpy as np

matplotlib.use("Agg")
from matplotlib import pyplot as plt

import settings
from solver import Channel


class Snapshots:
    def __init__(self, ax, every):
        self.ax, self.every, self.due = ax, every, 0.0

    def __call__(self, channel):
        if channel.t >= self.due:
            self.due += self.every
            self.ax.plot(channel.x, channel.h + channel.bed, lw=0.7)
            print(
                f"t={channel.t:6.3f} volume={channel.h.sum() * channel.dx:.6f} peak flow={channel.q.max():.6f}"
            )


if __name__ == "__main__":
    survey = np.loadtxt(os.path.join(os.path.dirname(__file__), "bed.txt"))
    channel = Channel(*survey.T)
    fig, ax = plt.subplots(figsize=(5, 2.5))
    ax.fill_between(channel.x, channel.bed, color="tan")
    try:
        print(channel.run(settings.T_END, callbacks=[Snapshots(ax, 5.0)]), "steps")
        print("final depth", channel.h[::40].round(5))
    finally:
        fig.savefig("surface.png", dpi=60)
