import atexit
import random
from array import array

L = 20
GRAINS = 6000
random.seed(1987)
z = array("b", [2] * (L * L))
hist = {}
biggest = (0, None)
series = open("avalanches.txt", "w")


@atexit.register
def report():
    series.close()
    print("largest avalanche %d at grain %s" % biggest)


for grain in range(GRAINS):
    k = random.randrange(L * L)
    z[k] += 1
    stack = [k]
    size = 0
    while stack:
        k = stack.pop()
        if z[k] < 4:
            continue
        z[k] -= 4
        size += 1
        for nb, ok in (k - L, k >= L), (k + L, k < L * L - L), (k - 1, k % L), (k + 1, (k + 1) % L):
            if ok:
                z[nb] += 1
                stack.append(nb)
    if size:
        series.write(f"{grain} {size}\n")
        hist[size.bit_length()] = hist.get(size.bit_length(), 0) + 1
        if size > biggest[0]:
            biggest = size, grain

for b in sorted(hist):
    print(str(2 ** (b - 1)).rjust(5), "*" * (hist[b] // 10), hist[b])
print("mean height", sum(z) / len(z))
