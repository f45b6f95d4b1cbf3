import warnings
import numpy as np
import pandas as pd

warnings.filterwarnings("ignore")
np.random.seed(7)

dates = pd.bdate_range("2015-01-01", periods=700)
rets = pd.DataFrame(
    np.random.standard_t(5, (700, 8)) * 0.008 + np.linspace(-3e-4, 6e-4, 8),
    index=dates,
    columns=["asset%d" % i for i in range(8)],
)
prices = 100 * (1 + rets).cumprod()

summary = pd.DataFrame(columns=["final", "sharpe", "drawdown", "trades"], dtype=float)
for lookback in [20, 60]:
    signal = prices.pct_change(lookback).shift(1).dropna()
    held = []
    wealth, trades, curve = 1.0, 0, {}
    for date, row in signal.iterrows():
        if date.dayofweek == 0:
            top = list(row.nlargest(3).index)
            changed = len(set(top) - set(held))
            wealth *= 1 - 0.0005 * changed
            trades += changed
            held = top
        wealth *= 1 + sum(rets.at[date, a] for a in held) / 3
        curve[date] = wealth
    curve = pd.Series(curve)
    daily = curve.pct_change()
    summary.loc[lookback] = [
        wealth,
        daily.mean() / daily.std() * 252**0.5,
        (curve / curve.cummax() - 1).min(),
        trades,
    ]

print(summary)
summary.to_json("backtest.json", indent=1)
