"""Telegraph model of transcription with the direct SSA."""

import json
import random
import statistics as st
from collections import Counter, namedtuple

Reaction = namedtuple("Reaction", "name rate change")


def build_model(k_on, k_off=0.6, k_tx=18.0, gamma=1.0):
    return [
        Reaction("on", lambda x: k_on * (1 - x["gene"]), {"gene": 1}),
        Reaction("off", lambda x: k_off * x["gene"], {"gene": -1}),
        Reaction("transcribe", lambda x: k_tx * x["gene"], {"mrna": 1}),
        Reaction("decay", lambda x: gamma * x["mrna"], {"mrna": -1}),
    ]


def ssa(model, state, rng):
    t = 0.0
    while True:
        a = [r.rate(state) for r in model]
        t += rng.expovariate(sum(a))
        (r,) = rng.choices(model, a)
        yield t, r.name
        for species, delta in r.change.items():
            state[species] += delta


def main():
    rng = random.Random(2718)
    summary = {}
    for k_on in (0.1, 0.5, 2.5):
        state = dict(gene=0, mrna=0)
        fired, samples, next_sample = Counter(), [], 10.0
        for t, name in ssa(build_model(k_on), state, rng):
            while next_sample < t:
                samples.append(state["mrna"])
                next_sample += 1.0
            fired[name] += 1
            if t > 600:
                break
        mu = st.fmean(samples)
        summary[k_on] = {"mean": mu, "fano": st.pvariance(samples) / mu, "fired": fired}
        print(k_on, round(mu, 3), round(summary[k_on]["fano"], 3), fired.most_common())
    with open("telegraph.json", "w") as f:
        json.dump(summary, f, indent=2)


if __name__ == "__main__":
    main()
