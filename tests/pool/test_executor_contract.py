"""`harvester.Executor` and the joblib back end give what Python's and joblib's own workers give.

Each program runs with both, and must print the same.
"""

import sys
import textwrap

import pytest

from harness.index import WHEELHOUSE
from harness.lab import BIN

FUTURES = """
import concurrent.futures as futures, dataclasses, functools, multiprocessing, os, pickle, sys, time
import threading
from concurrent.futures.process import BrokenProcessPool
import harvester

Executor = harvester.Executor if sys.argv[1:] == ["harvester"] else futures.ProcessPoolExecutor

def raised_by(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
"""


def run(lab, program, *arguments):
    lab.write({"main.py": program})
    return lab.admin.start(sys.executable, "main.py", *arguments).finish().out


def compare(lab, program, top=FUTURES, own="own"):
    program = top + textwrap.dedent(program)
    expected = run(lab, program, own)
    assert run(lab, program, "harvester") == expected
    return expected


def test_files_that_the_program_has_open_stay_open_when_a_call_writes_to_them(lab):
    lab.server("a")
    program = """
    import pathlib, sqlite3

    def record():
        with open("log.txt", "a") as log:
            log.write("call\\n")
        with sqlite3.connect("runs.db") as database:
            database.execute("insert into runs values ('call')")
        database.close()

    if __name__ == "__main__":
        for name in ("log.txt", "runs.db"):
            pathlib.Path(name).unlink(missing_ok=True)
        database = sqlite3.connect("runs.db", isolation_level=None)
        database.execute("create table runs (who)")
        with Executor(1, multiprocessing.get_context("spawn")) as pool, open("log.txt", "a", 1) as log:
            for _ in range(2):
                pool.submit(record).result()
                log.write("program\\n")
                database.execute("insert into runs values ('program')")
        print(*open("log.txt").read().split())
        print(*(who for (who,) in sqlite3.connect("runs.db").execute("select * from runs")))
    """
    assert compare(lab, program) == "call program call program\n" * 2


def test_a_call_never_damages_a_database_whose_journal_the_program_has_open(lab):
    lab.server("a")
    program = """
    import glob, sqlite3

    def add(who):
        database = sqlite3.connect("runs.db", isolation_level=None)
        database.execute("pragma journal_mode=wal")
        database.execute("create table if not exists runs (who)")
        database.execute("insert into runs values (?)", [who])
        return database

    database = add("before")
    with harvester.Executor(1) as pool:
        pool.submit(lambda: add("call").close()).result()
    database.execute("insert into runs values ('after')")
    database.close()
    for name in sorted(glob.glob("runs*.db")):
        print(*(who for (who,) in sqlite3.connect(name).execute("select * from runs")))
    """
    assert run(lab, FUTURES + textwrap.dedent(program)) == "before after\nbefore call\n"


def test_a_calls_output_keeps_its_bytes(lab):
    lab.server("a")
    program = """
    sys.stdout = open("out.bin", "w")
    with harvester.Executor(1) as pool:
        pool.submit(os.write, 1, bytes(range(256))).result()
    """
    run(lab, FUTURES + textwrap.dedent(program))
    assert (lab.project / "out.bin").read_bytes() == bytes(range(256))


def test_calls_find_the_scripts_definitions_and_the_initializers_globals(lab):
    lab.server("a")
    program = """
    table, seen, offset = None, [], 0

    class Settings:
        scale = 1

    @dataclasses.dataclass
    class Point:
        x: int

    def prepare(size):
        global table
        table = threading.Lock(), size
        seen.append("prepared")
        Settings.scale = 10

    def look(word):
        seen.append(word)
        return table[1], seen, Settings.scale

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    def shift(by):
        global offset
        offset = by

    def square(x):
        return Point(x * x + offset)

    def nest(method, function):
        with multiprocessing.get_context(method).Pool(1, shift, (100,)) as inner:
            return inner.map(function, [1, 2, 3])

    if __name__ == "__main__":
        with Executor(1, None, prepare, (7,)) as pool:
            print([pool.submit(look, word).result() for word in "ab"])
            print(pickle.loads(pool.submit(pickle.dumps, Point(1)).result()))
            print(pool.submit(fibonacci, 80).result())
            print(pool.submit(nest, "fork", square).result())
        with Executor(1) as pool:
            for method in ("fork", "spawn"):
                print(pool.submit(nest, method, square).result())
            print(list(pool.map(pow, range(5), range(4), chunksize=3)))
            print(raised_by(pool.map, abs, [], chunksize=0))
    """
    printed = compare(lab, program)
    assert "(7, ['prepared', 'a', 'b'], 10)" in printed
    assert printed.count("[Point(x=101), Point(x=104), Point(x=109)]") == 3


def test_an_exception_keeps_its_class_its_message_and_its_attributes(lab):
    lab.server("a")
    program = """
    class FitError(Exception):
        def __init__(self, model, *, step):
            super().__init__(f"{model} diverged at {step}")
            self.step = step

    class Worded(ValueError):
        def __init__(self, name):
            super().__init__(f"no {name}")

    class Missing(FileNotFoundError):
        __slots__ = ("attempts",)
        def __init__(self, path, attempts):
            super().__init__(2, "gone", path)
            self.attempts = attempts

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        low: int
        high: int

    def make():
        fit = FitError("tree", step=3)
        return [fit, Worded("data"), Missing("x.csv", 4), Frozen(1, high=2), ExceptionGroup("some", [fit])]

    def fail(number):
        raise make()[number]

    def fail_with_a_lock():
        error = FitError("tree", step=3)
        error.lock = threading.Lock()
        raise error

    def describe(error):
        return type(error), str(error), error.args, vars(error), getattr(error, "attempts", None)

    with harvester.Executor(1) as pool:
        for number, expected in enumerate(make()):
            error = pool.submit(fail, number).exception()
            assert repr(describe(error)) == repr(describe(expected)), describe(error)
            assert type(error) is type(expected)
        try:
            pool.submit(fail_with_a_lock).result()
        except FitError as error:
            print(error.step, "lock" in error.lock)
    """
    assert run(lab, FUTURES + textwrap.dedent(program)) == "3 True\n"


@pytest.mark.full
def test_shutdown_timeouts_callbacks_and_broken_workers(lab):
    lab.server("a")
    program = """
    def count_calls():
        sys.calls = getattr(sys, "calls", 0) + 1
        return sys.calls

    if __name__ == "__main__":
        print(raised_by(Executor, 0), raised_by(Executor, initializer=1))
        print(raised_by(Executor, max_tasks_per_child=0))
        with Executor(1, max_tasks_per_child=2) as pool:
            print([pool.submit(count_calls).result() for _ in range(5)])
        with Executor(1, initializer=int, initargs=["many"]) as pool:
            print(raised_by(pool.submit(abs, 1).result), raised_by(pool.submit, abs, 1))
        with Executor(1) as pool:
            print(raised_by(pool.submit(os._exit, 2).result))

        pool = Executor(1)
        called = []
        first = pool.submit(abs, -1)
        first.add_done_callback(lambda future: 1 / 0)
        first.add_done_callback(lambda future: called.append(future.result()))
        print(raised_by(next, pool.map(time.sleep, [2], timeout=0.01)))
        first.result()
        later = [pool.submit(time.sleep, 1) for _ in range(40)]
        later[-1].add_done_callback(lambda future: called.append(future.cancelled()))
        pool.shutdown(cancel_futures=True)
        print(all(future.done() for future in later), sorted(map(str, called)))
        print(raised_by(pool.submit, abs, 1))

        pool = Executor(1)
        pool.submit(abs, -2).add_done_callback(lambda future: print("before the exit:", future.result()))
        pool.shutdown(wait=False)
    """
    printed = compare(lab, program)
    assert "[1, 2, 1, 2, 1]" in printed and printed.count("BrokenProcessPool") == 3
    assert printed.endswith("before the exit: 2\n")


JOBLIB = """
import os, pathlib, sys, time
import joblib, harvester.joblib
from joblib import Parallel, delayed, parallel_config
"""


@pytest.mark.full
def test_joblib_runs_no_more_at_once_than_n_jobs(lab):
    lab.server("a", "--cpus", "3", "--share", f"{(shared := lab.shared_folder())}:rw")
    program = """
    def meet(folder, number, crowd):
        '''Waits until `crowd` calls have begun, and returns which worker it ran in.'''
        (folder / str(number)).touch()
        while len(os.listdir(folder)) < crowd:
            time.sleep(0.01)
        return vars(sys).setdefault("worker", os.urandom(8))

    with parallel_config(backend="harvester"):
        for n_jobs in (3, 2):
            (folder := pathlib.Path(sys.argv[1], str(n_jobs))).mkdir()
            folder.chmod(0o777)
            calls = (delayed(meet)(folder, number, n_jobs) for number in range(12))
            print(len(set(Parallel(n_jobs, batch_size=1)(calls))))
    """
    assert run(lab, JOBLIB + textwrap.dedent(program), shared) == "3\n2\n"


@pytest.mark.full
def test_joblib_takes_its_own_options_and_sees_changed_files(lab):
    lab.server("a")
    program = """
    def prepare(word):
        os.environ["WORD"] = word

    def look():
        return os.environ["WORD"], os.environ["OMP_NUM_THREADS"], pathlib.Path("setting.txt").read_text()

    options = {"inner_max_num_threads": 3, "initializer": prepare, "initargs": ["set"]}
    with parallel_config(sys.argv[1], n_jobs=2, **options):
        for text in ("old", "newer"):
            pathlib.Path("setting.txt").write_text(text)
            print(Parallel()([delayed(look)()]))
        print(sorted(Parallel(return_as="generator_unordered")(delayed(abs)(-n) for n in range(5))))
        for call in (delayed(int)("many"), delayed(time.sleep)(600)):
            try:
                Parallel(timeout=1 if call[0] is time.sleep else None)([call])
            except Exception as error:
                print(type(error).__name__)
    print(Parallel(2, sys.argv[1], initializer=prepare, initargs=["direct"])([delayed(os.getenv)("WORD")]))
    """
    assert "('set', '3', 'newer')" in compare(lab, program, JOBLIB, "loky")


@pytest.mark.full
def test_joblib_refuses_a_write_to_a_memory_map_that_would_be_lost(lab):
    lab.server("a")
    flags = ("--no-index", "--find-links", WHEELHOUSE, "--python", sys.executable, "--target", lab.project)
    lab.admin.start(BIN / "uv", "pip", "install", *flags, "numpy").finish()
    program = """
    import functools, numpy
    shared = numpy.memmap("../mapped.bin", float, "w+", shape=(4, 4))
    shared[:] = 1
    with parallel_config(backend="harvester"):
        print(*Parallel()(delayed(numpy.sum)(each) for each in (shared, shared.T, shared[:, 1])))
        for write in (
            delayed(numpy.copyto)(shared[:, 1], 2),
            delayed(lambda nested: nested["out"].fill(2))({"out": shared}),
            delayed(functools.partial(numpy.copyto, numpy.asarray(shared)))(2),
        ):
            try:
                Parallel()([write])
            except ValueError as error:
                print("read-only" in str(error))
    """
    assert run(lab, JOBLIB + textwrap.dedent(program)) == "16.0 16.0 4.0\n" + "True\n" * 3
