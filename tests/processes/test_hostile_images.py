"""An image whose records have been changed at will fails to load, or runs, and touches nothing outside.

`tests/unit/test_fuzz.py` damages the records' bytes. Here they stay well-formed, and reach the engine.
"""

import json
import random

import msgspec
import pytest

from harness.moving_processes import asking_program
from harvester.model import AttemptEnd, EndReason
from harvester_agent.core.actions import Kill
from harvester_agent.verify.local_runner import Observer
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import join, split_bytes

SCRIPT = """
    import mmap, socket, tempfile
    held = [socket.socketpair(), os.pipe(), tempfile.TemporaryFile(), mmap.mmap(-1, 4096), open("job.py")]
    os.mkfifo("/tmp/fifo")
    fork(int)
    ask()
"""


class _KillsOnceLoaded(Observer):
    def on_started(self, attempt):
        attempt.orders.put(Kill(attempt.key, AttemptEnd(EndReason.MIGRATE)))


def _change_one_value(document, rng):
    holder = document
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if isinstance(holder[key], list | dict) and holder[key] and rng.random() < 0.93:
            holder = holder[key]
        elif isinstance(value := holder[key], list):
            holder[key] = rng.choice([[], value * 2, value[::-1], value[1:]])
            return
        elif isinstance(value, int):
            holder[key] = rng.choice([0, 1, 2, -1, value + 1, value + 4096, 1 << 31, 1 << 63, 1 << 200])
            return
        else:
            holder[key] = rng.choice(["", "AAAA", "missing", "\0", "/proc/1/fd/0"]) if key else value
            return


@pytest.mark.parametrize("rounds", [4, pytest.param(200, marks=pytest.mark.full)])
def test_the_agent_hears_a_verdict_on_every_changed_image(tmp_path, rounds):
    runner, observer = asking_program(tmp_path, SCRIPT)
    runner.begin_run()
    with observer:
        snapshot = runner.run_attempt(observer, None)
    store = runner.last_attempt.open_store()
    saved = manifest.load(snapshot.manifest, store.get)
    records = b"".join(join(saved.memory[0].blob, store.get))
    rng = random.Random(0)
    endings = set()
    for _ in range(rounds):
        document = json.loads(records)
        for _ in range(3):
            _change_one_value(document, rng)
        store = runner.last_attempt.open_store()
        first = manifest.Part(split_bytes(json.dumps(document).encode(), store.put))
        listed = manifest.dump(msgspec.structs.replace(saved, memory=(first, *saved.memory[1:])), store.put)
        end = runner.run_attempt(_KillsOnceLoaded(), msgspec.structs.replace(snapshot, manifest=listed))
        endings.add(end.by)
    assert EndReason.UNLOADABLE in endings and endings <= {EndReason.UNLOADABLE, EndReason.MIGRATE}
