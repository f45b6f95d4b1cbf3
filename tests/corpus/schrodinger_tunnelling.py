"""Split-operator propagation of a wave packet through a square barrier."""

import click
import numpy as np
from scipy import fft


def propagate(psi, half_v, full_t):
    while True:
        psi = half_v * fft.ifft(full_t * fft.fft(half_v * psi))
        yield psi


@click.command()
@click.option("--points", default=512, show_default=True)
@click.option("--steps", default=600, show_default=True)
@click.option("--height", "heights", multiple=True, type=float, default=(1.0, 2.0, 3.0, 4.0))
@click.option("--output", type=click.File("w"), default="transmission.dat")
def cli(points, steps, heights, output):
    x, dx = np.linspace(-60, 60, points, endpoint=False, retstep=True)
    k = 2 * np.pi * fft.fftfreq(points, dx)
    dt = 0.03
    psi0 = np.exp(-((x + 18) ** 2) / 36 + 2j * x)
    psi0 /= np.linalg.norm(psi0)
    for v0 in heights:
        V = np.where(abs(x) < 0.6, v0, 0)
        frames = propagate(psi0, np.exp(-0.5j * dt * V), np.exp(-0.5j * dt * k**2))
        for i, psi in zip(range(steps), frames):
            transmitted = np.sum(abs(psi[x > 0.6]) ** 2)
            if i % 50 == 0:
                output.write(f"{v0} {i * dt:.2f} {transmitted:.8f}\n")
        click.echo(f"V0 = {v0}: T = {transmitted:.8f}, norm = {np.linalg.norm(psi):.10f}")


if __name__ == "__main__":
    cli()
