# end-to-end distance of self-avoiding walks
import configparser
import math
import os
import random

import tally
from lattice import *

cfg = configparser.ConfigParser()
cfg.read(os.path.join(os.path.dirname(os.path.abspath(__file__)), "run.ini"))
random.seed(cfg.getint("run", "seed"))

points = []
for n in map(int, cfg["run"]["lengths"].split()):
    walk = rod(n)
    tally.reset()
    for move in range(cfg.getint("run", "moves")):
        walk = pivot(walk)
        if move > 200:
            tally.add(r2(walk))
    print("N=%d <R2>=%.3f rejected=%d" % (n, tally.mean(), tally.rejected))
    points.append((math.log(n), math.log(tally.mean())))

(x0, y0), *_, (x1, y1) = points
print("nu ~", round((y1 - y0) / (x1 - x0) / 2, 4))
