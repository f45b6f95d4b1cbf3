import math
import random
import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

TOPICS = {
    "astro": "galaxy redshift halo quasar lensing survey stellar dust",
    "neuro": "cortex spike synapse dendrite stimulus recording plasticity noise",
    "climate": "aerosol ocean forcing monsoon dust ice feedback survey",
}
COMMON = "we the of a model data show results in and with naïve large method".split()
TOKEN = re.compile(r"[^\W\d]{2,}")


def write_documents(folder, rng):
    for i in range(150):
        topic = rng.choice(sorted(TOPICS))
        vocab = COMMON + rng.sample(TOPICS[topic].split(), 5)
        with (folder / f"{i:03d}_{topic}.txt").open("w", encoding="utf-8") as f:
            for _ in range(rng.randint(8, 20)):
                print(" ".join(rng.choices(vocab, k=12)).capitalize(), f"[{rng.randint(1, 40)}].", file=f)


def unit(vec):
    norm = math.hypot(*vec.values())
    return {w: x / norm for w, x in vec.items()}


with tempfile.TemporaryDirectory() as tmp:
    write_documents(Path(tmp), random.Random(4))
    tf, df = defaultdict(Counter), Counter()
    for path in sorted(Path(tmp).glob("*.txt")):
        with path.open(encoding="utf-8") as f:
            for line in f:
                tf[path.stem].update(m.group().lower() for m in TOKEN.finditer(line))
        df.update(tf[path.stem].keys())

vectors = {d: unit({w: n * math.log(len(tf) / df[w]) for w, n in c.items()}) for d, c in tf.items()}
hits, total = Counter(), 0.0
for d, v in vectors.items():
    sim, nearest = max((sum(x * u.get(w, 0) for w, x in v.items()), e) for e, u in vectors.items() if e != d)
    hits[d[4:], nearest[4:]] += 1
    total += sim
print(sorted(hits.items()))
print(f"vocabulary {len(df)}, mean nearest similarity {total / len(vectors):.6f}")
