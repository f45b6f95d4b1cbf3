"""State inside a library that Harvester has never heard of is carried, or refuses the snapshot."""

import pytest

from harness.pythons import PYTHONS

LIBRARY = """
    import collections, functools, itertools, random, threading

    precision, registry, recent = 3, {}, collections.OrderedDict(a=1, b=2)
    FAST, EXACT, MISSING = object(), object(), object()
    mode, local, generator, serial = FAST, threading.local(), random.Random(0), itertools.count()

    colours, draw = itertools.cycle("rgb"), random.Random(1).random

    class Model:
        made = 0

        def __init_subclass__(cls):
            registry[cls.__name__] = cls

        def scale(self):
            return 1

    def remember(value, seen=[]):
        seen.append(value)
        return seen

    def _make_counter():
        count = 0
        def bump():
            nonlocal count
            return (count := count + 1)
        return bump

    bump = _make_counter()

    @functools.cache
    def settings():
        return {}

    def factory(factor):
        return type("Made", (Model,), {"scale": lambda self: factor})
"""
LATER = """
    import random, tool

    TABLE, SEED = [random.random(), tool.precision], random.random()

    def digits(count=tool.precision):
        return count
"""


@pytest.mark.parametrize("python", PYTHONS)
def test_settings_registries_patches_caches_and_identities_are_carried(bench, python):
    script = """
        import random, tool
        tool.precision, tool.mode, tool.local.depth = 9, tool.EXACT, 2
        random.seed(1)
        import later
        tool.Model.scale = lambda self: 5
        del tool.Model.made
        class Mine(tool.Model):
            pass
        made, marker, shared = tool.factory(7)(), tool.MISSING, tool.settings()
        tool.recent.move_to_end("a")
        for i in range(20):
            shared["i"] = i
            print(tool.precision, tool.mode is tool.EXACT, marker is tool.MISSING, tool.local.depth)
            print(Mine().scale(), made.scale(), tool.registry["Mine"] is Mine, hasattr(Mine, "made"))
            print(tool.remember(i), tool.bump(), tool.settings(), tool.generator.random(), next(tool.serial))
            print(later.TABLE, later.SEED, later.digits(), tool.recent, next(tool.colours), tool.draw())
    """
    bench.write({"job.py": script, "lib/tool.py": LIBRARY, "lib/later.py": LATER})
    bench.moves_rightly("job.py", python=python)


def test_what_an_import_prints_or_writes_happens_once(bench):
    library = (
        "import os\nos.mkdir('out')\nprint('banner')\nwith open('log', 'w') as log:\n    log.write('start')\n"
    )
    script = (
        "import tool\nfor i in range(9):\n    with open('log', 'a') as log:\n        print(i, file=log)\n"
    )
    bench.write({"job.py": script, "lib/tool.py": library})
    assert bench.moves_rightly("job.py") == "banner\n"


def test_an_import_that_the_script_has_barred_stays_barred(bench):
    library = "try:\n    import blake3\nexcept ImportError:\n    pass\n"
    script = "import sys\nsys.modules['blake3'] = None\nimport tool\nfor i in range(99):\n    print(i)\n"
    bench.write({"job.py": script, "lib/tool.py": library})
    bench.moves_rightly("job.py")


def test_what_a_library_holds_and_cannot_move_is_named(bench):
    library = "import hashlib\nsums = {}\ndef start():\n    sums['all'] = hashlib.md5()\n"
    bench.write(
        {"job.py": "import tool\ntool.start()\nfor i in range(99):\n    pass\n", "lib/tool.py": library}
    )
    found = bench.verify("job.py")
    assert (
        found["verdict"] == "refused" and "the library's tool.sums holds a _hashlib.HASH" in found["reason"]
    )


def test_an_object_of_cs_that_an_import_made_refuses_since_it_may_have_changed(bench):
    library = "import sqlite3\ndatabase = sqlite3.connect(':memory:')\n"
    bench.write({"job.py": "import tool\nfor i in range(99):\n    pass\n", "lib/tool.py": library})
    assert "the library's tool.database holds an open SQLite connection" in bench.verify("job.py")["reason"]


def test_a_module_of_the_jobs_may_have_the_name_of_one_of_pythons(bench):
    script = "import array\nfor i in range(99):\n    pass\nimport signal\nprint(array.whose, signal.whose)\n"
    bench.write({"job.py": script, "array.py": "whose = 'mine'", "signal.py": "whose = 'mine'"})
    bench.moves_rightly("job.py")


@pytest.mark.full
def test_compiled_code_refuses_until_it_has_an_adapter(bench):
    script = "import blake3, harvester\n{}\nfor i in range(99):\n    print(i)\n"
    bench.write({"job.py": script.format("")})
    assert "the library blake3 has compiled code" in bench.verify("job.py")["reason"]
    forced = bench.run("--checkpoint", "force", "job.py").stdout
    assert forced.startswith(
        "identical after 5 moves: it was saved by force, which dropped this: the library"
    )
    bench.write({"job.py": script.format("harvester.adapter('blake3', dict, len)")})
    bench.moves_rightly("job.py")


def test_a_library_can_give_adapters_for_its_classes_and_itself(bench):
    library = """
        import hashlib, harvester

        class Digest:
            def __init__(self, fed=b""):
                self.fed, self.hash = fed, hashlib.md5(fed)

            def feed(self, data):
                self.fed += data
                self.hash.update(data)

        def reset(fed=b""):
            global default
            default = Digest(fed)

        reset()
        harvester.adapter(Digest, lambda digest: digest.fed, Digest)
        harvester.adapter("tool", lambda: default.fed, reset)
    """
    script = """
        import tool
        mine = tool.Digest()
        for i in range(9):
            mine.feed(b"a")
            tool.default.feed(b"b")
        print(mine.hash.hexdigest(), tool.default.hash.hexdigest())
    """
    bench.write({"job.py": script, "lib/tool.py": library})
    bench.moves_rightly("job.py")
