"""`harvester.Executor`, from programs that use it. Each asserts for itself, and says when it is through."""

import signal
import sys
import textwrap

import pytest

from harness.waiting import until

TOP = """
import concurrent.futures as futures, os, sys, time, traceback
import harvester

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)

def raised(future):
    return future.exception(60)

"""


def start(lab, program, member=None, *arguments):
    lab.write({"main.py": TOP + textwrap.dedent(program) + "\nprint('through')"})
    return (member or lab.admin).start(sys.executable, "main.py", *arguments)


@pytest.mark.full
def test_it_is_an_executor_even_with_no_pool(bare_lab):
    bare_lab.write({"helper.py": "def double(x): return 2 * x"})
    program = """
    import dataclasses, threading, helper

    @dataclasses.dataclass
    class Point:
        x: int

        def scaled(self):
            return scale * self.x

    scale = 1

    class Odd(Exception):
        def __reduce__(self): return int, ("not a number",)

    def fail():
        raise KeyError("the cause")

    def odd():
        raise Odd(1, 2)

    def report(text):
        print(text)
        with open("made.txt", "w") as file:
            file.write(text)

    cell = {}
    exec(compile("def from_a_cell(x): return x + 1", "<cell 1>", "exec"), cell)
    with harvester.Executor(1, env={"GREETING": "hello"}, time=3, memory="1G") as pool:
        assert isinstance(pool, futures.Executor)
        offset = 5
        squares = pool.map(lambda x, y: x * y + offset, range(500), range(500))
        assert list(squares) == [x * x + 5 for x in range(500)]
        assert pool.submit(helper.double, x=4).result() == 8
        assert pool.submit(cell["from_a_cell"], 1).result() == 2
        assert pool.submit(lambda p: Point(p.x + 1), Point(1)).result() == Point(2)
        assert pool.submit(os.getenv, "GREETING").result() == "hello"
        assert pool.submit(os.listdir, "/").result() != os.listdir("/"), "it is in a sandbox"
        assert pool.submit(bytes, 3_000_000).result() == bytes(3_000_000)
        pool.submit(setattr, __import__("json"), "mark", 1).result()
        assert pool.submit(lambda: sys.modules["json"].mark).result() == 1, "its worker is reused"
        for text in ("one", "two", "two"):
            pool.submit(report, text).result()
            assert open("made.txt").read() == text
            os.remove("made.txt")
        nodes = [Point(n) for n in range(5000)]
        for n in (3, 4):
            assert pool.submit(lambda node, nodes: node is nodes[n], nodes[n], nodes).result()
        scale = 2
        assert Point(1).scaled() == 2, "a result has changed our own class"

        told = "".join(traceback.format_exception(error := raised(pool.submit(fail))))
        assert type(error) is KeyError and 'main.py", line' in told and 'raise KeyError("the cause")' in told
        assert "Odd: (1, 2)" in str(raised(pool.submit(odd)))
        assert isinstance(raised(pool.submit(sys.exit, 3)), SystemExit)
        for unpicklable in (pool.submit(id, threading.Lock()), pool.submit(threading.Lock)):
            assert "pickle" in str(raised(unpicklable))
        assert "its worker died" in str(raised(pool.submit(os._exit, 0)))

        slow, *later = [pool.submit(time.sleep, 60), *(pool.submit(report, word) for word in ("no", "yes"))]
        assert later[0].cancel() and not futures.wait([slow], timeout=0.1).done
        assert set(futures.as_completed([slow, *later])) == {slow, *later}
        assert isinstance(slow.exception(), TimeoutError) and not slow.cancel()
    try:
        pool.submit(abs, 1)
    except RuntimeError:
        pass
    else:
        assert False
    for wrong, kind in (({"cpu": 1}, TypeError), ({"memory": "lots"}, ValueError)):
        try:
            harvester.Executor(**wrong)
        except kind as error:
            print(error)
    """
    lines = start(bare_lab, program).finish().out.splitlines()
    assert lines[:4] == ["one", "two", "two", "yes"] and lines[6:] == ["through"]
    assert "did you mean cpus?" in lines[4] and "'lots' is not a size" in lines[5]
    assert not bare_lab.guests()


def test_it_takes_the_options_of_remote_run(lab):
    lab.server("other")
    lab.server("chosen", "--cpus", "2", "--allow-network")
    (outside := lab.root / "outside.txt").write_text("sent")
    parent = lab.admin.submit("sh", "-c", "printf inherited > made.txt")
    program = """
    def look():
        import msgspec  # It is in the named interpreter, and in no index here.
        variables = [os.environ[name] for name in ("HARVESTER_MACHINE", "OMP_NUM_THREADS")]
        return *variables, open("outside.txt").read(), open("made.txt").read()

    with harvester.Executor(
        name="sweep", on="chosen", cpus=2, gpus=0, memory=1 << 30, time="1m", require="cpus >= 2", retries=1,
        input=[sys.argv[1]], python=sys.executable, network=True, queue="default", priority=-1,
        after=sys.argv[2], resource={}, stay=True,
    ) as pool:
        print(*pool.submit(look).result())
    """
    assert start(lab, program, None, outside, parent).finish().out == "chosen 2 sent inherited\nthrough\n"
    assert lab.job().name == "sweep"


@pytest.mark.full
def test_what_is_large_is_sent_once_and_no_call_sees_what_another_did_to_it(lab):
    agent = lab.enrol("a", "agent")
    down = agent.behind_relay()
    lab.run_agent(agent, "--dedicated")
    up = (ada := lab.enrol("ada")).behind_relay()
    program = """
    import pickle, random
    block, numbers = random.randbytes(2_000_000), [random.random() for _ in range(100_000)]

    class Buffer:
        def __init__(self, data): self.data = data
        def __reduce_ex__(self, _): return Buffer, (pickle.PickleBuffer(self.data),)

    def spoil(n, block, buffer, numbers):
        seen = block[n], buffer.data[0], numbers.pop()
        buffer.data[0] ^= 255
        return seen

    buffer = Buffer(bytearray(random.randbytes(2_000_000)))
    with harvester.Executor() as pool:
        calls = [pool.submit(spoil, n, block, buffer, numbers=numbers) for n in range(20)]
        for n, call in enumerate(calls):
            assert call.result() == (block[n], buffer.data[0], numbers[-1])
        numbers[-1] = 7
        assert pool.submit(spoil, 0, block, buffer, numbers).result()[2] == 7
    """
    assert start(lab, program, ada).finish().out == "through\n"
    assert 4e6 < up.bytes_up < 7e6 and 4e6 < down.bytes_down < 7e6


def test_no_file_is_lost_to_a_retry_or_to_another_worker(lab):
    lab.server("a", "--cpus", "2", "--share", f"{(shared := lab.shared_folder())}:rw")
    program = """
    def flaky(shared):
        open("flaky.txt", "w").close()
        if not os.path.exists(f"{shared}/tried"):
            open(f"{shared}/tried", "w").close()
            raise OSError

    def meet(me, other, shared):
        open(f"{shared}/{me}", "w").close()
        wait_for(f"{shared}/{other}")
        with open("log.txt", "a") as log:
            log.write(me)

    with harvester.Executor(retries=1) as pool:
        pool.submit(flaky, sys.argv[1]).result()
        list(pool.map(meet, "xy", "yx", sys.argv[1:] * 2))
    """
    assert "so it is kept" in start(lab, program, None, shared).finish().err
    assert sorted(path.read_text() for path in lab.project.glob("*.txt")) == ["", "x", "y"]


@pytest.mark.full
def test_calls_outlast_an_owner_and_a_coordinator_and_end_with_their_program(lab):
    share = ("--share", f"{(shared := lab.shared_folder())}:rw")
    first = lab.server("a", *share)
    program = """
    def linger(shared):
        open(f"{shared}/on-{os.environ['HARVESTER_MACHINE']}", "w").close()
        wait_for(f"{shared}/go")
        return os.environ["HARVESTER_MACHINE"]

    with harvester.Executor() as pool:
        print(pool.submit(linger, sys.argv[1]).result(), sum(pool.map(abs, range(100))), flush=True)
        pool.submit(time.sleep, 600).result()
    """
    run = start(lab, program, None, shared)
    until((shared / "on-a").exists)
    second = lab.server("b", *share)
    first.do("pause")
    until((shared / "on-b").exists)
    lab.admin.daemon.stop(signal.SIGKILL)
    (shared / "go").touch()
    lab.restart_coordinator()
    until(lambda: run.out == "b 4950\n" and lab.job().tasks == {"done": 101, "running": 1})
    assert lab.route()[0] == ("a", "owner")
    assert run.stop(signal.SIGINT) == -signal.SIGINT
    assert lab.job().state == "cancelled"
    until(lambda: not second.guests())


@pytest.mark.full
def test_a_program_that_was_asleep_loses_its_workers_and_then_goes_on(bare_lab):
    bare_lab.coordinator("--lost-after", "4s")
    agent = bare_lab.server("a")
    program = """
    import joblib, harvester.joblib
    with joblib.parallel_config(backend="harvester", env={"WHERE": "there"}):
        for _ in range(2):
            print(set(joblib.Parallel()(joblib.delayed(os.getenv)("WHERE") for _ in range(30))), flush=True)
            wait_for("go")
    """
    run = start(bare_lab, program)
    until(lambda: run.out or run.process.poll() is not None)
    run.send(signal.SIGSTOP)
    assert bare_lab.await_job("last", "cancelled").reason == "its program has gone silent"
    until(lambda: not agent.guests())
    bare_lab.write({"go": ""})
    run.send(signal.SIGCONT)
    assert run.finish().out == "{'there'}\n{'there'}\nthrough\n"


@pytest.mark.full
def test_quick_calls_that_a_worker_is_sent_together_still_end_one_by_one(lab):
    lab.server("a", "--cpus", "2", "--share", f"{(shared := lab.shared_folder())}:rw")
    program = """
    def note(number, shared):
        with open(f"{shared}/made", "a") as made:
            print(number, file=made)
        if number % 97 == 0:
            print("said", number)
        if number == 1500:
            os._exit(7)
        if number == 2000:
            wait_for(f"{shared}/2001")  # The calls behind a slow one must go to the other worker.
        if number == 2001:
            open(f"{shared}/2001", "w").close()
        return "x" * 100_000 if number == 2500 else 1 // (number % 1000 != 300) * number

    def scaled(value):
        return value * factor

    def changing():
        global factor
        for factor in (2, 3):
            yield 1

    with harvester.Executor() as pool:
        ended = [pool.submit(note, number, sys.argv[1]) for number in range(3000)]
        errors = {number: type(raised(each)).__name__ for number, each in enumerate(ended) if raised(each)}
        assert errors == dict.fromkeys((300, 1300, 2300), "ZeroDivisionError") | {1500: "BrokenProcessPool"}
        assert all(ended[each].result() == each for each in set(range(3000)) - {*errors, 2500})
        assert len(ended[2500].result()) == 100_000
        for factor in (1, 2):
            values = [1, 1.5, True, "é", b"b", "long" * 1000, [1], 1 << 5000]
            assert list(pool.map(scaled, values)) == [value * factor for value in values]
        assert list(pool.map(scaled, changing())) == [2, 3]
    """
    lines = start(lab, program, None, shared).finish().out.splitlines()
    assert sorted(lines) == sorted(["through", *(f"said {number}" for number in range(0, 3000, 97))])
    assert sorted(map(int, (shared / "made").read_text().split())) == list(range(3000))
