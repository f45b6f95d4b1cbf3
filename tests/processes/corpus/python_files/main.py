"""This walks a folder slowly, with a temporary folder, a mapped file, a log and a gzip stream all open."""

import gzip, logging, mmap, os, random, tempfile, time

logging.basicConfig(filename="run.log", format="%(message)s", level=logging.INFO)
rng = random.Random(8)
os.mkdir("inputs")
for i in range(1600):
    with open(f"inputs/measurement-{i:04}.txt", "w") as f:
        f.write(str(rng.randrange(256)))
with tempfile.TemporaryDirectory() as scratch, open("values.bin", "w+b") as values:
    values.truncate(1600)
    table = mmap.mmap(values.fileno(), 0)
    with gzip.open(scratch + "/names.gz", "wt") as names:
        for count, entry in enumerate(os.scandir("inputs"), 1):
            with open(entry) as f:
                table[int(entry.name[12:16])] = int(f.read())
            print(entry.name, file=names)
            if count % 40 == 0:
                logging.info("read %d", count)
                print("read", count, flush=True)
                time.sleep(0.04)
    with gzip.open(scratch + "/names.gz", "rt") as names:
        seen = names.readlines()
    print("names", len(seen), "distinct", len(set(seen)), "sum", sum(table[:]))
    table.close()
for name in os.listdir("inputs"):
    os.remove("inputs/" + name)
