"""A writer appends to a write-ahead log, while a second process reads from a snapshot that it holds open."""

import multiprocessing, random, sqlite3, time

TOTALS = "select count(*), sum(value) from samples"


def watch(pipe):
    db = sqlite3.connect("samples.db", isolation_level=None, timeout=3600)
    while pipe.recv():
        db.execute("begin")
        pipe.send(db.execute(TOTALS).fetchone())
        pipe.recv()
        held = db.execute(TOTALS).fetchone()
        db.execute("commit")
        pipe.send((held, db.execute(TOTALS).fetchone()))
    db.close()


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    rng = random.Random(4)
    db = sqlite3.connect("samples.db", timeout=3600)
    db.execute("pragma journal_mode = wal")
    db.execute("create table samples (id integer primary key, value)")
    ours, theirs = context.Pipe()
    reader = context.Process(target=watch, args=(theirs,))
    reader.start()
    for batch in range(40):
        ours.send(True)
        before = ours.recv()
        with db:
            db.executemany(
                "insert into samples values (null, ?)", [(rng.randrange(10**9),) for _ in range(3000)]
            )
            time.sleep(0.02)
        time.sleep(0.015)
        ours.send(True)
        print(batch, before, ours.recv(), flush=True)
        if batch % 9 == 8:
            print("checkpoint", db.execute("pragma wal_checkpoint(truncate)").fetchone())
    ours.send(False)
    reader.join()
    print(db.execute("pragma integrity_check").fetchall(), reader.exitcode)
    db.close()
