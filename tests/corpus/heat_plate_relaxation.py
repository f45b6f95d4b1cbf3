import numpy as np

nx = ny = 60
tol = 2e-4
grid = np.zeros((ny + 2, nx + 2))
grid[0, :] = 100.0
grid[:, 0] = np.linspace(100, 0, ny + 2)

# views into grid, so no index arithmetic in the loop
C = grid[1:-1, 1:-1]
N, S = grid[:-2, 1:-1], grid[2:, 1:-1]
W, E = grid[1:-1, :-2], grid[1:-1, 2:]
yy, xx = np.ogrid[:ny, :nx]
pipe = (xx - 30) ** 2 + (yy - 28) ** 2 < 16

it = 0
while True:
    new = 0.25 * (N + S + W + E)
    new[pipe] = -20
    err = np.abs(new - C).max()
    C[...] = new
    it += 1
    if it % 300 == 0:
        print("iter", it, "residual %.4e" % err)
    if err < tol:
        break

np.set_printoptions(precision=3, suppress=True, linewidth=120)
print("converged in", it)
print(C[::8, ::8])
np.savetxt("plate.txt", grid, fmt="%8.3f")
