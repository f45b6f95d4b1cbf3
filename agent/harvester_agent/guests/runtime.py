"""A copy of Harvester's job-side code for guests to see, so that `import harvester` works in any Python."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from harvester_checkpoint import disk

IMPORTABLE = "importable"
LIBRARIES = "libraries"
"""Not on a job's path: the runtime loads these privately, so that a job can have versions of its own."""

_CONTENTS = {IMPORTABLE: ("harvester", "harvester_checkpoint"), LIBRARIES: ("cloudpickle", "dill")}


def install(folder: Path) -> Path:
    disk.remove(folder)
    for shelf, packages in _CONTENTS.items():
        for package in packages:
            found = find_spec(package)
            assert found is not None and found.origin is not None
            unneeded = shutil.ignore_patterns("tests", "cli", "client")
            shutil.copytree(Path(found.origin).parent, folder / shelf / package, ignore=unneeded)
    return folder
