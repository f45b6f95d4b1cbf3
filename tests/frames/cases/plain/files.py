import csv
import gzip
import io
import logging
import os
import pathlib
import sys
import tempfile

logging.basicConfig(filename="run.log", filemode="w", level=logging.INFO, format="%(name)s %(message)s")
logging.getLogger("quiet").setLevel(logging.ERROR)
sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="latin-1", line_buffering=True)
os.mkdir("out")
os.chdir("out")
pathlib.Path("in.csv").write_bytes("".join(f"{i},é{'x' * 3000}\r\n" for i in range(7)).encode())
with gzip.open("in.gz", "wt") as packed:
    packed.write("\n".join(map(str, range(7))))
scratch = pathlib.Path(tempfile.mkdtemp())
with (
    open("in.csv", encoding="utf-8", newline="") as source,
    gzip.open("in.gz", "rt") as unpacked,
    open("out.csv", "w", encoding="utf-16", newline="") as target,
    tempfile.TemporaryFile() as nameless,
    tempfile.NamedTemporaryFile("w+") as named,
):
    reader, writer = csv.reader(source), csv.writer(target, delimiter=";")
    for row, line in zip(reader, unpacked, strict=True):
        writer.writerow([row[0], reader.line_num, line])
        logging.info("row %s", row[0])
        logging.getLogger("quiet").info("never")
        nameless.write(row[1][:2].encode())
        named.write(line)
        (scratch / row[0]).write_text(line)
        with open("appended", "a") as appended:
            print(row[1][:2], file=appended)
    nameless.seek(0)
    named.seek(0)
    print(nameless.read(), named.read(), "é")
for path in sorted(scratch.iterdir()):
    print(path.read_text(), appended.closed, appended.name, os.path.exists(named.name))
os.remove("in.gz")
