from pylab import *
from scipy.integrate import solve_ivp

r, a, h, e, m = 1.0, 1.0, 0.5, 0.6, 0.4


def rhs(t, y, K):
    prey, pred = y
    eaten = a * prey * pred / (1 + a * h * prey)
    return [r * prey * (1 - prey / K) - eaten, e * eaten - m * pred]


def peak(t, y, K):
    return rhs(t, y, K)[0]


peak.direction = -1


figure(figsize=(4, 3))
for K in arange(2, 7):
    sol = solve_ivp(rhs, (0, 90), [1.5, 0.5], args=(K,), events=peak, rtol=1e-6, dense_output=True)
    y = sol.sol(linspace(0, 90, 500))
    plot(y[0], y[1], lw=0.8, label="K=%d" % K)
    print(
        "K =",
        K,
        " period",
        round(mean(diff(sol.t_events[0])), 4),
        " amplitude",
        round(ptp(y[0, 300:]), 4),
        " nfev",
        sol.nfev,
    )
xlabel("prey")
ylabel("predator")
legend(fontsize=6)
savefig("phase.png", dpi=70)
