"""Rake survey weights to census margins, with jackknife standard errors."""

from typing import Annotated

import numpy as np
import pandas as pd
import typer

MARGINS = {
    "age": {"young": 0.3, "middle": 0.45, "old": 0.25},
    "area": {"urban": 0.6, "rural": 0.4},
}


def rake(df: pd.DataFrame, tol: float = 1e-8) -> pd.Series:
    w = pd.Series(1 / len(df), index=df.index)
    for _ in range(50):
        before = w.copy()
        for column, target in MARGINS.items():
            w *= df[column].map(target) / w.groupby(df[column]).transform("sum")
        if (w - before).abs().max() < tol:
            return w
    raise RuntimeError("raking did not converge")


def main(n: Annotated[int, typer.Option(min=100)] = 600, groups: int = 12):
    rng = np.random.default_rng(3)
    df = pd.DataFrame({c: rng.choice(list(levels), n) for c, levels in MARGINS.items()})
    df["agree"] = rng.random(n) < 0.3 + 0.3 * df.age.eq("old") + 0.15 * df.area.eq("rural")
    estimate = rake(df) @ df.agree
    replicates = []
    for g in range(groups):
        kept = df[df.index % groups != g]
        replicates.append(rake(kept) @ kept.agree)
    print(pd.crosstab(df.age, df.area))
    print(
        f"raw {df.agree.mean():.4f}, raked {estimate:.4f} ± {np.sqrt((groups - 1) * np.var(replicates)):.4f}"
    )


if __name__ == "__main__":
    typer.run(main)
