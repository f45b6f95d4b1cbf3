"""Level statistics of a disordered tight-binding chain."""

from dataclasses import asdict, dataclass

import numpy as np
import typer
from scipy.linalg import eigh_tridiagonal

app = typer.Typer(add_completion=False)


@dataclass
class Result:
    disorder: float
    ipr: float
    gap_ratio: float


def realisation(rng: np.random.Generator, size: int, w: float) -> tuple[float, float]:
    energies, states = eigh_tridiagonal(rng.uniform(-w / 2, w / 2, size), -np.ones(size - 1))
    gaps = np.diff(energies)
    ratio = np.minimum(gaps[1:], gaps[:-1]) / np.maximum(gaps[1:], gaps[:-1])
    return np.square(states**2).sum(axis=0).mean(), ratio.mean()


@app.command()
def run(size: int = 80, samples: int = typer.Option(30, help="Realisations per point"), seed: int = 58):
    strengths = [0.5, 1.0, 2.0, 4.0, 8.0]
    for w, child in zip(strengths, np.random.SeedSequence(seed).spawn(len(strengths)), strict=True):
        rng = np.random.default_rng(child)
        means = np.mean([realisation(rng, size, w) for _ in range(samples)], axis=0)
        typer.echo(asdict(Result(w, *means.round(6).tolist())))


if __name__ == "__main__":
    app()
