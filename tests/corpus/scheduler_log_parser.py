# who is using the cluster? summarise the accounting log
import csv, gzip, io, os, random, re, shutil
from itertools import groupby
from operator import itemgetter

random.seed(31)
os.makedirs("logs", exist_ok=True)
with open("logs/acct.log", "w") as f:
    for job in range(14000):
        if random.random() < 0.01:
            f.write("-- daemon restarted --\n")
        secs = int(random.paretovariate(1.3) * 300)
        f.write(
            "job=%d group=%s cpus=%d elapsed=%d:%02d:%02d state=%s\n"
            % (
                job,
                random.choice(["chem", "geo", "bio", "hep"]),
                2 ** random.randrange(7),
                secs // 3600,
                secs // 60 % 60,
                secs % 60,
                random.choice(["DONE"] * 8 + ["FAILED", "TIMEOUT"]),
            )
        )

with open("logs/acct.log", "rb") as src, gzip.GzipFile("logs/acct.log.gz", "wb", 3, mtime=0) as dst:
    shutil.copyfileobj(src, dst)
os.remove("logs/acct.log")

pat = re.compile(
    r"job=\d+ group=(?P<group>\w+) cpus=(?P<cpus>\d+) elapsed=(?P<t>[\d:]+) state=(?P<state>\w+)"
)
rows = []
bad = 0
with gzip.open("logs/acct.log.gz", "rt") as f:
    for lineno, line in enumerate(f, 1):
        m = pat.match(line)
        if not m:
            bad += 1
            continue
        h, mi, s = map(int, m["t"].split(":"))
        rows.append((m["group"], m["state"], int(m["cpus"]) * (h + mi / 60 + s / 3600)))

buf = io.StringIO()
w = csv.writer(buf, delimiter="\t", lineterminator="\n")
for key, grp in groupby(sorted(rows), key=itemgetter(0, 1)):
    hours = [r[2] for r in grp]
    w.writerow([*key, len(hours), "%.1f" % sum(hours)])
print(buf.getvalue(), end="")
print(lineno, "lines,", bad, "skipped")
open("usage.tsv", "w").write(buf.getvalue())
