"""The command line and the variables that a guest starts with."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from harvester.messages import Assignment
from harvester.model import JobSpec
from harvester_checkpoint import disk

OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_INHERITED = ("HOME", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "LOGNAME", "TZ", "USER")
_PROBE_S = 30


class Runtime:
    """Links to the agent's job-side code, so that `import harvester` works in any Python."""

    def __init__(self, folder: Path) -> None:
        disk.remove(folder)
        self.packages = _link(folder / "packages", "harvester", "harvester_checkpoint")
        self.libraries = _link(folder / "libraries", "cloudpickle", "dill")


def command(spec: JobSpec) -> list[str]:
    first, *rest = spec.command
    if first in ("python", "python3"):
        return [_python(spec), *rest]
    return [_python(spec), first, *rest] if first.endswith(".py") else [first, *rest]


def environment(assignment: Assignment, machine: str, runtime: Runtime, temporary: Path) -> dict[str, str]:
    spec = assignment.spec
    return {
        **{name: os.environ[name] for name in _INHERITED if name in os.environ},
        "PATH": _joined(os.path.dirname(_python(spec)), os.environ.get("PATH", os.defpath)),
        "PYTHONHASHSEED": str(int(assignment.key.job[:8], 16)),  # So that sets keep their order over a move.
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(temporary),
        **spec.env,
        "PYTHONPATH": _joined(str(runtime.packages), spec.env.get("PYTHONPATH", "")),
        "HARVESTER_JOB": assignment.key.job,
        "HARVESTER_MACHINE": machine,
    }


def python_version(spec: JobSpec) -> str:
    if spec.python is None:
        return OWN_PYTHON
    question = [spec.python, "-I", "-S", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
    try:
        answer = subprocess.run(question, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_S)
    except (OSError, subprocess.TimeoutExpired):
        return "none"
    return answer.stdout.decode(errors="replace").strip()[:16] or "none"


def _python(spec: JobSpec) -> str:
    return spec.python or sys.executable


def _joined(*paths: str) -> str:
    return os.pathsep.join(filter(None, paths))


def _link(folder: Path, *packages: str) -> Path:
    folder.mkdir(parents=True)
    for package in packages:
        found = find_spec(package)
        assert found is not None and found.origin is not None
        (folder / package).symlink_to(Path(found.origin).parent)
    return folder
