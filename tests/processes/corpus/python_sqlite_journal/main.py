"""Transactions spill to the database under its rollback journal, and every fourth is rolled back."""

import random, sqlite3, time

rng = random.Random(2)
db = sqlite3.connect("samples.db")
db.execute("pragma cache_size = 60")
db.execute("create table samples (id integer primary key, batch, value)")
db.execute("create index by_value on samples (value)")
for batch in range(36):
    db.executemany(
        "insert into samples values (null, ?, ?)", [(batch, rng.randrange(10**9)) for _ in range(1500)]
    )
    db.execute("update samples set value = value / 2 where id % 37 = ?", [batch])
    time.sleep(0.03)
    db.rollback() if batch % 4 == 3 else db.commit()
    print(batch, db.execute("select count(*), sum(value) from samples").fetchone(), flush=True)
print(db.execute("pragma integrity_check").fetchall())
db.close()
