"""Arrays and replicas, as a researcher runs them."""

import os
import pty
import re
import signal
import sys

import pytest

from harness import programs
from harness.waiting import until

CORRUPTING = """
from harvester.cli.main import main
from harvester_agent.runner import output_spool as spool
write = spool.Spool.write
spool.Spool.write = lambda self, data: write(self, data.replace(b"42", b"41"))
main()
"""


def test_each_task_starts_once_and_afresh_and_all_that_it_made_comes_back(pool):
    pool.write({"given.txt": "given\n", "doomed": ""})
    script = """
        set -e; mkdir $TMPDIR/mine; rm doomed; [ "$(ls)" = given.txt ]; [ "$(cat given.txt)" = given ]
        cat; echo $HARVESTER_TASK {}; echo err{} >&2; mkdir out; echo {} > out/{}.txt
        case {} in
            10|30) echo {} > same.txt;;
            20) echo more >> given.txt;;
            25) seq 100000;;
            35) (sleep 0.2; echo late; touch late) & ;;
        esac
    """
    (stdin := pool.root / "stdin").write_text("in ")
    labels = [*range(5, 45, 5), 3, 1, 2]
    run = pool.admin.remote_run("--array", "5-40:5, 3,1-2", "--stdin", stdin, "sh", "-c", script).finish()

    more = {25: "".join(f"{n}\n" for n in range(1, 100001)), 35: "late\n"}
    assert run.out == "".join(f"in {n} {n}\n{more.get(n, '')}" for n in labels)
    assert re.findall(r"(?m)^err(\d+)$", run.err) == list(map(str, labels))
    assert [pool.read(f"out/{n}.txt") for n in labels] == [f"{n}\n" for n in labels]
    assert (pool.read("same.txt"), pool.read("same.harvester-task-30.txt")) == ("10\n", "30\n")
    assert pool.read("same.harvester-task-10.txt") == "10\n"
    assert (pool.read("given.txt"), pool.read("late")) == ("given\nmore\n", "")
    assert not (pool.project / "doomed").exists() and "deleted by the job: doomed" in run.err
    assert "several tasks wrote same.txt" in run.err and "of 11 tasks, 11 done" in run.err
    seen = pool.admin.json("show", "last")
    assert (seen["state"], seen["exit_code"], seen["tasks"]) == ("done", 0, {"done": 11})
    assert [each["ended_by"] for each in seen["attempts"]] == ["exit"] * 11
    assert pool.agents["a"].daemon.err.count("has arrived") < 6, "the quick ones shared a sandbox"
    for label in (5, 40):  # One that ran alone, and one that did not.
        logs = pool.admin.harvester("logs", "last", "--task", label).finish()
        assert (logs.out, logs.err) == (f"in {label} {label}\n", f"err{label}\n")
    assert "has no task 4" in pool.admin.harvester("logs", "last", "--task", "4").refusal()


def test_nothing_that_a_task_leaves_reaches_the_next(pool):
    pool.write({"a": "A", "b": "B", "run.py": "import params\nprint(params.N)"})
    script = """
        set -e; mkfifo pipe; echo N={} > params.py; python run.py; rm params.py; cat a b
        if [ {} = 17 ]; then ln -f a b; fi
    """
    run = pool.admin.remote_run("--array", "10-19", "sh", "-c", script).finish()
    assert run.out == "".join(f"{n}\nAB" for n in range(10, 20))


def test_rows_reach_their_tasks_as_text_with_no_pool_and_under_a_bar(bare_lab):
    values = ["$(touch ran); `x` *", "two\nlines", "{n} {}", 'é "q"']
    rows = "".join(f'{n};"{value.replace(chr(34), 2 * chr(34))}"\r\n' for n, value in enumerate(values))
    bare_lab.write({"rows.csv": f"\ufeffn;the text\r\n{rows};\r\n".encode()})
    terminal, far_end = pty.openpty()
    command = ("--each", "rows.csv", "printf", "%s|", "{n}={the text}", "{{n}}")
    run = bare_lab.admin.remote_run(*command, stderr=far_end).finish()
    assert run.out == "".join(f"{n}={value}|{{n}}|" for n, value in enumerate(values))
    assert re.search(r"\r\[#*-+\] +\d+% \d of 4 tasks", os.read(terminal, 1 << 16).decode())
    assert os.listdir(bare_lab.project) == ["rows.csv"]
    for end in (terminal, far_end):
        os.close(end)


@pytest.mark.full
def test_failures_are_summed_up_and_only_they_are_retried_and_then_a_child_gets_every_file(lab):
    lab.server("a", "--share", f"{(shared := lab.shared_folder())}:rw")
    lab.write({"names.txt": "".join(f"n{n}\n" for n in range(1, 21))})
    script = f"""
        echo $0 >> {shared}/starts; echo half > $0.out
        case $0 in n2|n1[1-6]) [ -e {shared}/mended ] || {{ echo "no $0" >&2; exit 3; }};; esac
        case $0 in n17) [ -e {shared}/mended ] || sleep 60;; esac
        echo whole > $0.out
    """
    job = lab.admin.submit("--each", "names.txt", "--retries", "1", "--time", "3s", "sh", "-c", script, "{}")
    child = lab.admin.submit("--after", job, "sh", "-c", "cat *.out | uniq -c")
    waited = lab.admin.harvester("wait", job).finish(3)
    assert (
        "of 20 tasks, 12 done, 8 failed" in waited.err
        and "task 2 (n2) exited with 3 on a: no n2" in waited.err
    )
    assert "the failed tasks are 2,11-17" in waited.err
    assert lab.read("n2.out") == "half\n" and lab.job(child).state == "held"
    assert len((shared / "starts").read_text().split()) == 20 + 7

    (shared / "starts").unlink()
    (shared / "mended").touch()
    assert lab.admin.do("retry", job) == f"{job}\n"
    lab.admin.do("wait", job)
    assert sorted((shared / "starts").read_text().split()) == sorted(f"n{n}" for n in (2, *range(11, 18)))
    assert [path.read_text() for path in lab.project.glob("*.out")] == ["whole\n"] * 20
    lab.await_job(child, "done")
    assert lab.admin.do("logs", child).split() == ["20", "whole"]
    assert "nothing of job" in lab.admin.harvester("retry", job).refusal()


@pytest.mark.full
def test_a_long_task_moves_from_where_it_was_and_can_be_followed(lab):
    first = lab.server("a")
    programs.install(lab, programs.SAVABLE)
    job = lab.admin.submit("--array", "7", "--env", "HOLD_ON=a", "job.py")
    logs = lab.admin.harvester("logs", "-f", job, "--task", "7")
    until(lambda: "step 9" in logs.out)
    lab.server("b")
    first.do("pause")
    assert logs.finish().out.count("starting") == 1 and logs.out.count("step") == 20
    assert lab.admin.harvester("wait", job).code == 7
    assert lab.read("steps.txt").split() == list(map(str, range(20)))
    assert lab.route(job) == [("a", "owner"), ("b", "exit")]


@pytest.mark.full
def test_a_million_tasks_wait_in_little_room_give_way_to_others_and_can_be_stopped_and_go_on(pool):
    assert "at most 10,000,000 tasks" in pool.admin.remote_run("--array", "1-10000001", "true").refusal()
    run = pool.admin.remote_run("--array", "1-1000000", "echo", "{}")
    until(lambda: "\n50\n" in run.out)
    assert (pool.admin.folder.path / "coordinator/pool.db").stat().st_size < 1 << 20
    assert pool.enrol("ada").remote_run("echo", "mine").finish().out == "mine\n"
    assert run.stop(signal.SIGINT) == 130
    counts = pool.job().tasks
    assert set(counts) == {"done", "cancelled"} and sum(counts.values()) == 10**6
    assert pool.job().exit_code == 137
    assert run.out.split()[: counts["done"]] == list(map(str, range(1, counts["done"] + 1)))
    pool.admin.do("retry", "last")
    until(lambda: pool.job().tasks["done"] > counts["done"])
    pool.admin.do("hold", "last")
    assert set(pool.job().tasks) == {"done", "held"}


@pytest.mark.full
def test_a_corrupt_machine_is_outvoted_and_reported_and_a_tie_is_broken(lab):
    lab.server("bad", program=(sys.executable, "-c", CORRUPTING))
    lab.server("a")
    answer = ("sh", "-c", "echo $((6 * 7)); date +%N >&2; echo file > made")
    tied = lab.admin.remote_run("--replicas", "2", *answer).finish(125)
    assert "have no majority; there is no other machine to ask" in tied.err
    assert not tied.out and not os.listdir(lab.project)

    lab.server("b")
    run = lab.admin.remote_run("--replicas", "3", *answer).finish()
    assert (run.out, lab.read("made")) == ("42\n", "file\n") and "bad disagreed with the majority" in run.err
    assert sorted(machine for machine, _ in lab.route()) == ["a", "b", "bad"]

    lab.agents["b"].do("pause")
    job = lab.admin.submit("--replicas", "2", "--array", "1", *answer)
    until(lambda: any("runs once more" in line for line in lab.admin.json("why", job)["history"]))
    lab.agents["b"].do("resume")
    lab.admin.do("wait", job)
    assert lab.admin.do("logs", job) == "42\n"
    outvoted = {each["name"]: each["outvoted"] for each in lab.admin.json("machines")}
    assert outvoted == {"a": 0, "b": 0, "bad": 2} and "outvoted in 2 of 2" in lab.admin.do("machines")

    for differing in ("echo $HARVESTER_MACHINE > made", "exit $(printf %d \\'$HARVESTER_MACHINE)"):
        differs = ("--require", "name != 'bad'", "sh", "-c", differing)
        assert "no majority" in lab.admin.remote_run("--replicas", "2", *differs).finish(125).err


@pytest.mark.full
def test_a_task_that_turns_out_long_starts_again_alone_and_is_then_saved(lab):
    first = lab.server("a")
    programs.install(lab, "import os\nif os.environ['HARVESTER_TASK'] < '3': exit()\n" + programs.SAVABLE)
    job = lab.admin.submit("--array", "1-3", "--env", "HOLD_ON=a", "job.py")
    logs = lab.admin.harvester("logs", "-f", job, "--task", "3")
    until(lambda: "step 9" in logs.out)
    lab.server("b")
    first.do("pause")
    assert logs.finish().out.count("starting") == 1
    assert sorted(lab.route(job)) == [
        ("a", "exit"),
        ("a", "exit"),
        ("a", "owner"),
        ("a", "unshared"),
        ("b", "exit"),
    ]


@pytest.mark.full
def test_a_large_folder_is_passed_from_task_to_task_with_nothing_of_the_one_before(pool):
    pool.write({f"data/{number // 50}/{number}": f"{number:03}" for number in range(300)})
    script = """
        set -e; [ "$(find . | wc -l)" = 308 ]
        [ "$(cat data/0/1 data/0/2 data/0/3 data/5/299)" = 001002003299 ]
        [ ! -x data/0/4 ]; [ "$(stat -c %h data/0/5)" = 1 ]; stat -c %z data/1/50
        cp -p data/0/1 $TMPDIR/old; printf xxx > data/0/1; touch -r $TMPDIR/old data/0/1
        mv data/0/2 data/0/3; chmod +x data/0/4; ln data/0/5 link; mkfifo data/pipe; rm -r data/5
    """
    # With `--stay` each task runs alone. A file keeps its change time only if it was passed on.
    run = pool.admin.remote_run("--array", "1-8", "--stay", "sh", "-c", script).finish()
    assert len(set(run.out.splitlines())) < len(run.out.splitlines()) == 8
