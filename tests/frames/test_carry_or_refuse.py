"""What could make a moved script differ from an unmoved one is carried, or refuses the save by name."""

import textwrap

import pytest

from harness import programs
from harness.verifying import NUMERIC, OWN, SCIENCE
from harness.waiting import until

full = pytest.mark.full
LINES = "".join(f"{number}\n" for number in range(30))


def with_state(top="", fields="", below="", step="pass", end="", loop="while state.step < 12"):
    return "\n".join(
        [
            "import harvester",
            textwrap.dedent(top),
            f"state = harvester.state(step=0, {fields})",
            below,
            f"{loop}:",
            f"    {step}",
            "    state.step += 1",
            "    harvester.safepoint()",
            end,
            "print(state.step)",
        ]
    )


def case(name, *values, python=OWN, is_quick=False):
    return pytest.param(*values, python, id=name, marks=() if is_quick else full)


def assert_refused(bench, cause, python=OWN):
    found = bench.verify("job.py", moves=1, python=python)
    assert found["verdict"] == "refused" and cause in found["reason"], found["reason"]


WORKER = """
    import queue, threading, time
    tasks = queue.Queue()
    def work():
        while True:
            task = tasks.get()
            {pause}
            state.total += task
            tasks.task_done()
    threading.Thread(target=work, name="adder", daemon=True).start()
"""
HARMLESS = """
    import mmap, random, sqlite3, threading, time, zipfile
    from concurrent.futures import ThreadPoolExecutor
    from random import random as draw
    random.seed(1)
    header = open("lines")
    first = next(header)
    setup = random.Random(1)
    offset = setup.random()
    database = sqlite3.connect(":memory:")
    with zipfile.ZipFile("data.zip", "w") as archive:
        for number in range(12):
            archive.writestr(zipfile.ZipInfo(str(number)), "x" * number)
    archive = zipfile.ZipFile("data.zip")
    with open("mapped", "w+b") as file:
        file.truncate(12)
        mapped = mmap.mmap(file.fileno(), 12)
    pool = ThreadPoolExecutor(1)
    def tick():
        while True:
            time.sleep(0.5)
    threading.Thread(target=tick, daemon=True).start()
""".replace(":memory:", "results.db")
STATE_CARRIED = [
    case(
        "what is outside the state and loses nothing",
        with_state(
            HARMLESS,
            step="own = random.Random(state.step); file = open('lines'); mapped[state.step] = 7; "
            "print(draw(), own.random(), file.readline(), archive.read(str(state.step)), "
            "pool.submit(abs, state.step).result())",
        ),
        is_quick=True,
    ),
    case(
        "a worker that finishes its queue",
        with_state(
            WORKER.format(pause="time.sleep(0.01)"),
            "total=0",
            step="tasks.put(state.step)",
            end="tasks.join(); print(state.total)",
        ),
        is_quick=True,
    ),
    case(
        "a generator and a reader deep in the state",
        with_state(
            "import random\nsource = random.Random(1)\nfile = open('lines')",
            "parts={'source': source, 'file': file}",
            step="print(source.random(), state.parts['source'].random(), next(file))",
        ),
    ),
    case(
        "views inside and outside the state",
        with_state(
            """
            import numpy
            grid = numpy.zeros((4, 6), order="F")
            edge = grid[::-1, 0]
            big = numpy.zeros(1 << 18)
            days = numpy.zeros(1 << 18, "M8[D]")
            """,
            "inner=grid[1:-1], grid=grid, parts=[big[5:9], big[7:]], days=[days[:2], days]",
            step="state.inner += 1; edge[0] += 2; state.parts[0] += 1; state.days[0] += 1",
            end="print(state.grid, state.parts[1].sum(), state.days[1][:3])",
        ),
        python=NUMERIC,
        is_quick=True,
    ),
    case(
        "the generator and the views of torch, and tables that share memory until one is written to",
        with_state(
            """
            import pandas, torch
            torch.manual_seed(0)
            weights = torch.zeros(6)
            table = pandas.DataFrame({"x": [1.0, 2.0]})
            """,
            "weights=weights, part=weights[2:], empty=torch.zeros(0), table=table, column=table['x']",
            step="state.part += torch.rand(4)",
            end="state.column.iloc[0] = 9; print(state.weights, state.table)",
        ),
        python=SCIENCE,
    ),
    case(
        "an HDF5 file that is closed at each safe point",
        with_state(
            "import h5py, os\nh5py.File('out.h5', 'w').close()",
            step="with h5py.File('out.h5', 'a') as file: file[str(state.step)] = state.step",
            end="print(list(h5py.File('out.h5'))); os.remove('out.h5')",
        ),
        python=SCIENCE,
    ),
]
STATE_REFUSED = [
    case(
        "a reader",
        with_state("file = open('lines')", loop="for line in file"),
        "lines is being read but is not in the state",
        is_quick=True,
    ),
    case(
        "a reader whose header was skipped",
        with_state("file = open('lines')\nnext(file)", loop="for line in file"),
        "lines is being read",
    ),
    case(
        "a reader in no variable", with_state(loop="for line in open('lines', 'rb')"), "lines is being read"
    ),
    case(
        "a reader that is opened late",
        with_state(step="file = open('lines') if state.step < 3 else file; file.readline()"),
        "lines is being read",
    ),
    case(
        "a compressed reader",
        with_state(
            "import gzip\nopen('z', 'wb').write(gzip.compress(b'a\\n' * 30, mtime=0))",
            loop="for line in gzip.open('z', 'rt')",
        ),
        "z is being read",
    ),
    case(
        "a generator",
        with_state("import random\ntools = {'draw': random.Random(1).random}", step="print(tools['draw']())"),
        "`tools` holds a random generator that is not in the state",
        is_quick=True,
    ),
    case(
        "a generator of NumPy's that is made below the state",
        with_state(
            "import numpy", below="source = numpy.random.default_rng(1)", step="print(source.random())"
        ),
        "`source` holds a random generator",
        python=NUMERIC,
    ),
    case(
        "a generator of torch's",
        with_state(
            "import torch\nsource = torch.Generator().manual_seed(1)", step="torch.rand(1, generator=source)"
        ),
        "`source` holds a random generator",
        python=SCIENCE,
    ),
    case(
        "a bare descriptor",
        with_state("import os\nout = os.open('out', os.O_WRONLY | os.O_CREAT)", step="os.write(out, b'x')"),
        "out is open for writing outside Python's file objects",
        is_quick=True,
    ),
    case(
        "an open HDF5 file",
        with_state("import h5py\nfile = h5py.File('out.h5', 'w')", step="file[str(state.step)] = 1"),
        "out.h5 is open for writing",
        python=SCIENCE,
    ),
    case(
        "a worker that stays busy",
        with_state(WORKER.format(pause="time.sleep(60)"), "total=0", step="tasks.put(1)"),
        "the thread adder is in the middle of its work",
    ),
    case(
        "an unfinished task",
        with_state(
            "import concurrent.futures, threading\n"
            "pool = concurrent.futures.ThreadPoolExecutor(1)\nended = threading.Event()",
            step="task = pool.submit(ended.wait)",
            end="ended.set()",
        ),
        "holds a task that a worker has not finished",
    ),
    case(
        "results in a queue",
        with_state(
            "import queue\nresults = queue.Queue()", step="results.put(1)", end="print(results.qsize())"
        ),
        "`results` holds a queue that is not in the state",
    ),
    case(
        "views that have no common array",
        with_state(
            "import numpy\nmemory = bytearray(32)",
            "first=numpy.frombuffer(memory), second=numpy.frombuffer(memory)",
        ),
        "in the state share memory",
        python=NUMERIC,
    ),
]


@pytest.mark.parametrize(("script", "python"), STATE_CARRIED)
def test_the_state_method_carries(bench, script, python):
    bench.write({"job.py": script, "lines": LINES})
    bench.moves_rightly("job.py", moves=2, python=python)


@pytest.mark.parametrize(("script", "cause", "python"), STATE_REFUSED)
def test_the_state_method_refuses(bench, script, cause, python):
    bench.write({"job.py": script, "lines": LINES})
    assert_refused(bench, cause, python)


NODES = "class Node:\n    pass\nnodes = [Node() for _ in range(40)]\n"
LOOP = "for node in nodes:\n    print({})\n"
FRAMES_CARRIED = [
    case(
        "hashes, ids among other numbers, and hard links",
        NODES + "import os\nopen('a', 'w').close()\nos.link('a', 'b')\n"
        "hashes = {hash(node) for node in nodes} | {hash((node, 1)) for node in nodes}\n"
        "ids = [*range(1000, 1030), *map(id, nodes)]\n"
        + LOOP.format(
            "hash(node) in hashes, hash((node, 1)) in hashes, id(node) in ids, "
            "open('a', 'a').write('x'), os.path.getsize('b')"
        ),
        is_quick=True,
    ),
    case(
        "a library that only detects encodings",
        NODES
        + "import charset_normalizer.md as compiled, charset_normalizer, sklearn.linear_model\n"
        + "assert not compiled.__file__.endswith('.py')\n"
        + LOOP.format("charset_normalizer.detect('déjà vu'.encode())"),
        python=SCIENCE,
    ),
]
FRAMES_REFUSED = [
    case(
        "an id in a text",
        NODES + "names = {f'n{id(node)}' for node in nodes}\n" + LOOP.format("f'n{id(node)}' in names"),
        "keeps the id() of an object in the text 'n",
        is_quick=True,
    ),
    case(
        "an id in hexadecimal",
        NODES + "names = [hex(id(node)) for node in nodes]\n" + LOOP.format("hex(id(node)) in names"),
        "keeps the id() of an object in the text '0x",
    ),
    case(
        "an id in an array",
        NODES + "import array\nids = array.array('q', map(id, nodes))\n" + LOOP.format("id(node) in ids"),
        "keeps the id() of an object in an array",
    ),
    case(
        "a calculation with an id",
        NODES + "slots = {id(node) % 9973 for node in nodes}\n" + LOOP.format("id(node) % 9973 in slots"),
        "calculates with the id() of an object",
    ),
    case(
        "the hash of a class",
        NODES + "kept = hash(Node)\n" + LOOP.format("kept == hash(Node)"),
        "hash() of a type",
    ),
    case(
        "a C library that is in no variable",
        NODES + "import ctypes\nctypes.CDLL(None).srand(3)\n" + LOOP.format("ctypes.CDLL(None).rand()"),
        "it has opened the C library with ctypes",
        is_quick=True,
    ),
]


@pytest.mark.parametrize(("script", "python"), FRAMES_CARRIED)
def test_the_frames_method_carries(bench, script, python):
    bench.write({"job.py": script})
    assert "False" not in bench.moves_rightly("job.py", moves=2, python=python)


@pytest.mark.parametrize(("script", "cause", "python"), FRAMES_REFUSED)
def test_the_frames_method_refuses(bench, script, cause, python):
    bench.write({"job.py": script})
    assert_refused(bench, cause, python)


@full
@pytest.mark.parametrize(("adapted", "verdict"), [("Unrelated", "refused"), ("dice.Dice", "identical")])
def test_a_class_adapter_answers_only_for_the_c_libraries_of_its_own_package(bench, adapted, verdict):
    package = """
        import ctypes
        class Dice:
            def roll(self):
                return ctypes.CDLL(None).abs(-4)
    """
    script = f"""
        import dice, harvester
        class Unrelated:
            pass
        harvester.adapter({adapted}, lambda instance: None, lambda value: {adapted}())
        dice.Dice().roll()
        for i in range(60):
            print(i)
    """
    bench.write({"job.py": script, "lib/dice.py": package})
    found = bench.verify("job.py", moves=1)
    assert found["verdict"] == verdict, found
    assert ("dice has opened the C library" in str(found["reason"])) == (verdict == "refused")


def test_a_forced_save_is_refused_if_it_does_not_load(bench):
    script = """
        import blake3, harvester
        class Digest:
            def __init__(self, inner):
                self.inner, self.name = inner, inner.name
        harvester.adapter(Digest, lambda digest: digest.inner, Digest)
        digest = Digest(blake3.blake3())
        for i in range(60):
            print(digest.name)
    """
    bench.write({"job.py": script})
    told = bench.run("--checkpoint", "force", "--moves", 1, "job.py").stdout
    assert told.startswith("refused: at job.py") and "saved by force does not load (" in told


@full
def test_a_trial_load_leaves_the_running_jobs_files_alone(bench):
    script = """
        import blake3, tool
        for i in range(30):
            with open("log", "a") as log:
                print(i, file=log)
    """
    bench.write({"job.py": script, "lib/tool.py": "open('log', 'w').close()"})
    told = bench.run("--checkpoint", "force", "--moves", 1, "job.py").stdout
    assert told.startswith("refused: ") and "on trial would change log" in told


@full
def test_a_save_that_runs_out_of_time_blames_the_objects(lab):
    script = """
        import time
        class Point:
            def __init__(self, number):
                self.x = number
        points = [Point(number) for number in range(600_000)]
        while True:
            time.sleep(0.01)
    """
    agent = lab.server("a", "--save-limit", "3s")
    lab.write({"job.py": script})
    lab.admin.submit("--checkpoint", "force", "--memory", "600M", "--checkpoint-every", "2s", "job.py")
    until(lambda: "saving its objects takes longer than" in agent.daemon.err, "the save to be given up")
    assert "long call" not in agent.daemon.err


@full
def test_files_under_home_move_with_the_state_and_stdin_outside_it_refuses(pool):
    script = """
        import os, sys, harvester
        from gate import gate
        os.makedirs(parts := os.path.expanduser("~/parts"), exist_ok=True)
        state = harvester.state(is_written=False)
        if not state.is_written:
            open(parts + "/one", "w").close()
            state.is_written = True
            print("ready")
        gate(harvester.safepoint)
        print(os.listdir(parts))
        for line in sys.stdin:
            while not os.path.exists(os.environ["TMPDIR"] + "/go"):
                harvester.safepoint()
            break
    """
    programs.install(pool, script)
    pool.write({"../typed": LINES})
    run = pool.admin.remote_run(
        *programs.BY_FRAMES_OR_STATE,
        "--stdin",
        "../typed",
        "--checkpoint-every",
        "200ms",
        "--env",
        "HOLD_ON=a",
        "job.py",
    )
    until(lambda: "ready" in run.out, "the job to start")
    second = pool.server("b")
    pool.admin.do("migrate", "last", "--to", "b", "--migrate", "disk")
    until(lambda: "sys.stdin is being read but is not in the state" in run.err, "the refusal")
    pool.open_gate(second)
    assert run.finish().out == "ready\n['one']\n"
    assert pool.route() == [("a", "migrate"), ("b", "exit")]
