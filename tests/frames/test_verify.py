"""`harvester verify`: its verdicts, and the reasons that it gives."""

import pytest

FRAMES = ("--checkpoint", "frames")
LOOP = "for i in range(99):\n    print(i)\n"


@pytest.mark.parametrize(
    ("top", "reason"),
    [
        ("threading.Timer(2, int).start()", "the thread Thread-1 is running; let it end"),
        pytest.param(
            "child = subprocess.Popen(['sleep', '2'])", "it has a child process", marks=pytest.mark.full
        ),
        pytest.param("os.system('sleep 2 &')", "it has a child process", marks=pytest.mark.full),
        (
            "holder = types.SimpleNamespace(link=socket.socket())",
            "`holder.link` holds an open socket; close it",
        ),
        ("number = os.open('job.py', os.O_RDONLY)", "job.py; close it before the long loop"),
        ("signal.alarm(999)", "an alarm is set"),
        ("os.dup2(2, 0)", "descriptor 0 has been redirected"),
        ("out = open('../outside', 'w')", "is open for writing, outside the job's folder"),
        (
            "out = gzip.GzipFile('out.gz', 'w', mtime=0)",
            "`out` holds a compressed file that is open for writing",
        ),
    ],
)
def test_what_cannot_move_refuses_with_the_place_the_cause_and_the_cure(bench, top, reason):
    bench.write({"job.py": f"import gzip, os, signal, socket, subprocess, threading, types\n{top}\n{LOOP}"})
    found = bench.verify("job.py")
    assert (found["verdict"], found["moves"]) == ("refused", 0)
    assert found["reason"].startswith("at job.py line ") and reason in found["reason"]
    assert found["stdout"].count("\n") == 99


def test_a_variable_in_a_function_is_named_and_a_later_safe_point_is_taken(bench):
    work = "import hashlib\ndef work():\n    digest = hashlib.md5()\n    for i in range(99):\n        pass\n"
    bench.write({"held.py": work + "work()\n", "freed.py": work + "work()\nprint(1)\n"})
    assert "`digest` in work() holds a _hashlib.HASH" in bench.verify("held.py")["reason"]
    bench.moves_rightly("freed.py", moves=1)


def test_a_snapshot_that_was_refused_keeps_nothing_of_the_jobs_alive(bench):
    script = """
        import hashlib, weakref
        class Thing:
            pass
        def work():
            for i in range(30):
                things = [Thing(), hashlib.md5()]
                watch = weakref.ref(things[0])
                things[0] = None
                print(watch())
        keep = hashlib.md5()
        work()
    """
    bench.write({"job.py": script})
    found = bench.verify("job.py")
    assert (found["verdict"], found["stdout"]) == ("refused", "None\n" * 30)


@pytest.mark.full
def test_the_first_difference_is_shown(bench):
    top = "import os\nfirst = os.getpid()\n" + LOOP
    bench.write(
        {
            "a.py": top + "print(first == os.getpid())",
            "b.py": top + "open('f', 'w').write(str(first == os.getpid()))",
        }
    )
    ran = bench.run(*FRAMES, "a.py")
    assert ran.stdout == "different after 5 moves: line 100 of stdout was 'True' plainly, and 'False' moved\n"
    assert ran.returncode == 1
    assert bench.verify("b.py")["reason"] == "the contents of f differ"
    assert sorted(path.name for path in bench.project.iterdir()) == ["a.py", "b.py"]


def test_a_script_that_differs_from_itself_is_unrepeatable(bench):
    bench.write({"job.py": "import os\nprint(os.urandom(8))"})
    assert bench.verify("job.py")["verdict"] == "unrepeatable"


def test_arguments_reach_the_script_and_a_crash_is_a_failure(bench):
    bench.write({"job.py": f"import sys\n{LOOP}raise ValueError(sys.argv[1:])"})
    ran = bench.run(*FRAMES, "--moves", 2, "job.py", "--moves", "x")
    assert ran.stdout == (
        "failed after 2 moves: even unmoved it exits with 1 (ValueError: ['--moves', 'x']); "
        "moving changed nothing\n"
    )
    assert ran.returncode == 1


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ("def broken(:", "exits with 1 (SyntaxError"),
        (f"{LOOP}raise SystemExit(3)", "exits with 3; moving changed nothing"),
        (f"import os\n{LOOP}os.kill(os.getpid(), 9)", "exits with 137"),
    ],
)
def test_any_end_but_success_is_a_failure(bench, script, told):
    bench.write({"job.py": script})
    found = bench.verify("job.py", moves=1)
    assert found["verdict"] == "failed" and told in found["reason"]


def test_a_refusal_after_good_moves_is_a_refusal(bench):
    bench.write({"job.py": f"import socket\n{LOOP}link = socket.socket()\n{LOOP}"})
    ran = bench.run(*FRAMES, "--moves", 2, "job.py")
    assert ran.stdout.startswith("refused after 1 move: ") and "`link` holds an open socket" in ran.stdout
    assert ran.returncode == 1


@pytest.mark.full
def test_a_script_too_long_to_count_is_moved_by_the_clock(bench):
    script = """
        import time
        for i in range(300_000):
            pass
        for i in range(90):
            time.sleep(0.02)
        print(i)
    """
    bench.write({"job.py": script})
    bench.moves_rightly("job.py", moves=3)


def test_a_script_that_keeps_state_is_moved_by_that(bench):
    script = """
        import harvester
        outside = 0
        state = harvester.state(step=0)
        while state.step < 20:
            state.step, outside = state.step + 1, outside + 1
            print(state.step{})
            harvester.safepoint()
    """
    bench.write({"good.py": script.format(""), "bad.py": script.format(", outside")})
    bench.moves_rightly("good.py")
    assert bench.verify("bad.py")["verdict"] == "different"


@pytest.mark.parametrize(
    ("command", "error"), [("gone.py", "there is no script"), ("true", "takes a Python script")]
)
def test_bad_input_gets_one_line(bench, command, error):
    ran = bench.run(*FRAMES, command)
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (1, "", 1) and error in ran.stderr
