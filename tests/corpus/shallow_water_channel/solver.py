import numpy as np

from settings import CELLS, CFL, G


class Channel:
    def __init__(self, stations, elevations):
        self.x, self.dx = np.linspace(stations[0], stations[-1], CELLS, retstep=True)
        self.bed = np.interp(self.x, stations, elevations)
        self.state = np.zeros((2, CELLS))
        self.h, self.q = self.state
        self.h[:] = np.where(self.x < 30, 2.5, 1.0) - self.bed
        self.t = 0.0

    def step(self):
        u = np.concatenate([self.state[:, :1], self.state, self.state[:, -1:]], axis=1)
        u[1, [0, -1]] *= -1
        h, q = u
        speed = np.max(abs(q / h) + np.sqrt(G * h))
        f = np.array([q, q * q / h + G * h * h / 2])
        flux = (f[:, 1:] + f[:, :-1] - speed * np.diff(u)) / 2
        dt = CFL * self.dx / speed
        self.state -= dt / self.dx * np.diff(flux)
        self.q -= dt * G * self.h * np.gradient(self.bed, self.dx)
        self.t += dt

    def run(self, t_end, callbacks=()):
        steps = 0
        with np.errstate(invalid="raise", divide="raise"):
            while self.t < t_end:
                self.step()
                steps += 1
                for callback in callbacks:
                    callback(self)
        return steps
