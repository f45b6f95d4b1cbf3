"""Scripts that are moved again and again give what they give under plain Python."""

import ast
import sys
from pathlib import Path

import pytest

from harness import random_programs
from harness.pythons import PYTHONS
from harness.verifying import NUMERIC, OWN, SCIENCE

_CASES = Path(__file__).parent / "cases"
_CORPUS = Path(__file__).parents[1] / "corpus"
_REFUSED = {
    "lorenz_sweep_sqlite.py": "`db` holds an open SQLite connection",
    "microscopy_cell_counts.py": "`movie` holds a memmap",
    "sensor_chunks.py": "holds a pandas._libs.parsers.TextReader",
}


def _names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "__pycache__")


def _corpus():
    """All is slow but a sample of what needs no library."""
    for number, name in enumerate(_names(_CORPUS)):
        files = [*(_CORPUS / name).rglob("*.py")] or [_CORPUS / name]
        nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
        imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
        own = {part for file in files for part in file.with_suffix("").relative_to(_CORPUS).parts}
        is_plain = {each.partition(".")[0] for each in imported} <= {*sys.stdlib_module_names, *own}
        marks = () if is_plain and number % 12 == 0 else pytest.mark.full
        yield pytest.param(name, OWN if is_plain else SCIENCE, id=name, marks=marks)


@pytest.mark.parametrize(
    ("python", "moves"),
    [
        pytest.param(OWN, 6, id="own-briefly"),
        *(pytest.param(*each.values, 20, id=each.id, marks=pytest.mark.full) for each in PYTHONS),
    ],
)
@pytest.mark.parametrize("case", _names(_CASES / "plain"))
def test_the_language_and_the_standard_library(bench, case, python, moves):
    bench.moves_rightly(case, moves=moves, python=python, folder=_CASES / "plain")


CLOSING = """
import collections, operator, sys
def items():
    try:
        yield 1
    {}:
        print("closing")
    print("closed")
queue = collections.deque("abc")
ahead, back, spoilt = iter(queue), reversed(queue), iter(other := collections.deque("ab"))
other.pop()
print(next(items(), 0), next(ahead), repr(sys.exception()))
print(any(items()), next(back), operator.length_hint(ahead), operator.length_hint(back))
try:
    print(*ahead, *back, next(spoilt))
except RuntimeError as error:
    print(error)
"""


@pytest.mark.full
@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("handler", ["finally", "except GeneratorExit"])
def test_a_generator_that_is_let_go_and_the_iterators_of_a_deque(bench, handler, python):
    bench.write({"job.py": CLOSING.format(handler)})
    assert bench.verify("job.py", moves=20, python=python)["verdict"] == "identical"


@pytest.mark.parametrize("case", _names(_CASES / "numeric"))
def test_numpy_and_tqdm(bench, case):
    bench.moves_rightly(case, python=NUMERIC, folder=_CASES / "numeric")


@pytest.mark.full
@pytest.mark.parametrize("case", _names(_CASES / "science"))
def test_the_scientific_libraries(bench, case):
    bench.moves_rightly(case, moves=3, python=SCIENCE, folder=_CASES / "science")


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 30))]
)
def test_random_programs(bench, seed, python):
    bench.write({"job.py": random_programs.program(seed)})
    bench.moves_rightly("job.py", moves=7 + seed % 7, python=python)


@pytest.mark.parametrize(("name", "python"), [*_corpus()])
def test_the_corpus(bench, name, python):
    script, folder = (name, _CORPUS) if name.endswith(".py") else ("main.py", _CORPUS / name)
    if name in _REFUSED:
        assert _REFUSED[name] in bench.verify(script, moves=3, python=python, folder=folder)["reason"]
    else:
        bench.moves_rightly(script, moves=3, python=python, folder=folder)


def test_a_package_run_with_flags_under_click(bench):
    main = """
        import sys, click
        from . import model

        @click.command()
        @click.option("--steps", type=int)
        def main(steps):
            for _ in range(steps):
                given = click.get_current_context().params
                click.echo((model.step(), sys.flags.optimize, sys.argv[1:], given))

        main()
    """
    model = "print('imported')\ncount = 0\ndef step():\n    global count\n    return (count := count + 1)\n"
    bench.write({"sim/__init__.py": "", "sim/__main__.py": main, "sim/model.py": model})
    output = bench.moves_rightly("-W", "error", "-Om", "sim", "--steps", "9")
    assert output.count("imported") == 1 and "(9, 1, ['--steps', '9'], {'steps': 9})" in output


def test_multiprocessing_works_before_and_after_a_move(bench):
    script = """
        import multiprocessing

        def square(x):
            return x * x

        def squares(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(square, range(3))

        if __name__ == "__main__":
            print(squares("fork"))
            for i in range(300):
                print(i)
            print(squares("fork"), squares("spawn"))
    """
    bench.write({"job.py": script})
    bench.moves_rightly("job.py", moves=2)
