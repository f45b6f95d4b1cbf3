# 2d ising, single spin flips
import random, math

random.seed(42)
L = 12
NSWEEP = 120
NTHERM = 30
s = [[random.choice([-1, 1]) for j in range(L)] for i in range(L)]


def energy():
    e = 0
    for i in range(L):
        for j in range(L):
            e -= s[i][j] * (s[(i + 1) % L][j] + s[i][(j + 1) % L])
    return e


def sweep():
    global E, nacc
    for _ in range(L * L):
        i = random.randrange(L)
        j = random.randrange(L)
        dE = 2 * s[i][j] * (s[i - 1][j] + s[(i + 1) % L][j] + s[i][j - 1] + s[i][(j + 1) % L])
        if dE <= 0 or random.random() < math.exp(-dE / T):
            s[i][j] *= -1
            E += dE
            nacc += 1


E = energy()
out = open("mag_vs_T.dat", "w")
out.write("# T  |m|  e  cv\n")
for T in [3.5, 3.0, 2.6, 2.3, 2.0, 1.5]:
    nacc = 0
    m = e1 = e2 = 0.0
    for n in range(NSWEEP):
        sweep()
        if n < NTHERM:
            continue
        m += abs(sum(map(sum, s)))
        e1 += E
        e2 += E * E
    k = NSWEEP - NTHERM
    cv = (e2 / k - (e1 / k) ** 2) / T**2 / L**2
    print("T=%.2f m=%.4f e=%.4f cv=%.4f acc=%d" % (T, m / k / L**2, e1 / k / L**2, cv, nacc))
    print(T, m / k / L**2, e1 / k / L**2, cv, file=out)
out.close()
assert E == energy()
