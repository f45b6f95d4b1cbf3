"""Runs one leg of a job, up to its next move or its end: `python -m harness.legs FOLDER`.

FOLDER holds the project and all that passes from one leg to the next, so the legs can run on different
machines. The last leg leaves the job's exit code and output in `FOLDER/result.json`.
"""

import json
import shutil
import sys
from pathlib import Path

import msgspec

from harness.moving_processes import Answering, runner_for
from harvester.model import EndReason, Snapshot


def run_leg(folder):
    command, root = json.loads((folder / "plan.json").read_text())
    root = Path(root)
    shutil.copytree(folder / "project", root / "project")
    try:
        runner = runner_for(command, root / "project", root)
        runner.begin_run()
        base = None
        if (folder / "snapshot.json").exists():
            base = msgspec.json.decode((folder / "snapshot.json").read_bytes(), type=Snapshot)
            shutil.copytree(folder / "attempt", runner.last_attempt.path)
        with Answering(runner.workspace.temporary, is_resumed=base is not None) as observer:
            end = runner.run_attempt(observer, base)
        assert isinstance(end, Snapshot) or end.by is EndReason.EXIT, end
        shutil.rmtree(folder / "attempt", ignore_errors=True)
        shutil.copytree(runner.last_attempt.path, folder / "attempt")
        with open(folder / "stdout", "ab") as output:
            for stream in runner.last_attempt.path.glob("stdout"):
                output.write(stream.read_bytes())
        if isinstance(end, Snapshot):
            (folder / "snapshot.json").write_bytes(msgspec.json.encode(end))
        else:
            result = [end.exit_code, (folder / "stdout").read_text()]
            (folder / "result.json").write_text(json.dumps(result))
    finally:
        shutil.rmtree(root)


if __name__ == "__main__":
    run_leg(Path(sys.argv[1]))
