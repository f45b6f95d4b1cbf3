"""Lennard-Jones fluid in a periodic box, velocity Verlet with rescaling."""

import numpy as np
from tqdm import trange


class System:
    def __init__(self, cells=3, density=0.7, temperature=1.2, seed=1):
        rng = np.random.default_rng(seed)
        self.n = cells**3
        self.box = (self.n / density) ** (1 / 3)
        self.x = (np.indices((cells,) * 3).reshape(3, -1).T + 0.5) * self.box / cells
        self.v = rng.normal(0, temperature**0.5, self.x.shape)
        self.v -= self.v.mean(axis=0)
        self.f, self.u = self.forces()

    def forces(self):
        d = self.x[:, None] - self.x[None]
        d -= self.box * np.rint(d / self.box)
        r2 = np.einsum("ijk,ijk->ij", d, d)
        np.fill_diagonal(r2, np.inf)
        s6 = r2**-3
        return np.einsum("ij,ijk->ik", 24 * (2 * s6**2 - s6) / r2, d), 2 * np.sum(s6**2 - s6)

    @property
    def temperature(self):
        return (self.v**2).sum() / (3 * self.n - 3)

    def advance(self, dt):
        self.v += 0.5 * dt * self.f
        self.x = (self.x + dt * self.v) % self.box
        self.f, self.u = self.forces()
        self.v += 0.5 * dt * self.f


def main():
    md = System()
    thermo = []
    with open("traj.xyz", "w") as xyz:
        for step in trange(1200, desc="MD"):
            md.advance(0.004)
            if step < 400 and step % 20 == 0:
                md.v *= np.sqrt(1.2 / md.temperature)
            thermo.append((md.temperature, md.u / md.n))
            if step % 100 == 0:
                xyz.write(f"{md.n}\nstep {step}\n")
                np.savetxt(xyz, md.x, fmt="Ar %.5f %.5f %.5f")
    for block in np.split(np.array(thermo), 6):
        print("T = {:.5f}  U/N = {:.5f}".format(*block.mean(axis=0)))


if __name__ == "__main__":
    main()
