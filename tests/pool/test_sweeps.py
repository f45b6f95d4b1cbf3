"""A grid, and the table of its tasks, as a researcher uses them."""

import csv
import io


def test_a_grid_runs_every_combination_and_its_table_has_them_all(pool):
    script = 'echo "$1" "$CODE"; exit $CODE'
    grid = ("--grid", "state=-0.50,=A1", "--grid", "code=0,3", "--env", "CODE={code}")
    run = pool.admin.remote_run(*grid, "sh", "-c", script, "sh", "{state}").finish(3)
    assert run.out == "-0.50 0\n-0.50 3\n=A1 0\n=A1 3\n"

    tasks = pool.admin.json("tasks", "last")
    assert [(each["task"], each["parameters"], each["exit_code"]) for each in tasks[1:3]] == [
        (2, {"state": "-0.50", "code": "3"}, 3),
        (3, {"state": "=A1", "code": "0"}, 0),
    ]
    assert all(each["run_s"] is not None and each["machine"] == "a" for each in tasks)
    assert all(each["cpu_s"] is not None and each["peak_memory_bytes"] for each in tasks)
    rows = list(csv.DictReader(io.StringIO(pool.admin.do("tasks", "last", "--csv"))))
    assert [(row["{state}"], row["state"]) for row in rows[1:3]] == [("-0.50", "failed"), ("'=A1", "done")]
    assert pool.admin.do("tasks", "last").splitlines()[4].split()[:5] == ["4", "=A1", "3", "failed", "3"]
