"""Holds what differs when a job starts in a container image. See `harvester_checkpoint.image_root`."""

import marshal
import os
from collections.abc import Sequence
from pathlib import Path

from harvester.model import LOCALE_VARIABLES
from harvester.sandbox import bundle
from harvester_agent.environments.pythons import OWN
from harvester_agent.isolation.sandbox import OWN_FOLDERS, Mount

_COMMAND_FILE = "command"
_OF_THE_MACHINE = (*LOCALE_VARIABLES, "LD_LIBRARY_PATH", "TZ")
"""These variables name files of the submitter's system or the agent's, which an image seldom has."""
_DRIVER = OWN_FOLDERS / "gpu-driver"
_LIBRARY_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib")
_DRIVER_LIBRARIES = (
    "libcuda.so*",
    "libcudadebugger.so*",
    "libnvcuvid.so*",
    "libnvidia-*.so*",
    "libnvoptix.so*",
)
_DRIVER_PROGRAMS = (Path("/usr/bin/nvidia-smi"),)


def login_variables(usual: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in usual.items() if name not in _OF_THE_MACHINE} | {
        "SHELL": "/bin/sh"
    }


def start(
    command: Sequence[str], variables: dict[str, str], folder: str, control: Mount, runtime: Path
) -> list[str]:
    """Returns the command that enters the image and runs the given one.

    The job's variables go through a file, since its `LD_LIBRARY_PATH` could break the agent's Python.
    """
    (control.source / _COMMAND_FILE).write_bytes(marshal.dumps((list(command), variables, folder)))
    return _running("image_root.main(sys.argv[1])", runtime, str(control.target / _COMMAND_FILE))


def start_exec(runtime: Path) -> list[str]:
    """Returns the command that takes one of `harvester exec` into the image. It lacks its last argument."""
    return _running("image_root.run_beside_job(int(sys.argv[1]))", runtime)


def start_worker(channel: str, runtime: Path) -> list[str]:
    """Returns the command of an array's batch worker, which thus needs no Python in the image."""
    code = "from harvester.sandbox.workers import commands; image_root.enter_for_good(); commands.main()"
    return _running(code, runtime, channel)


def self_check(runtime: Path) -> list[str]:
    return _running("image_root.enter_for_good()", runtime)


def _running(code: str, runtime: Path, *arguments: str) -> list[str]:
    imports = "import sys; sys.path.append(sys.argv.pop(1)); from harvester_checkpoint import image_root"
    flags = ("-I", "-S", "-X", "utf8")
    return [
        str(OWN.executable),
        *flags,
        "-c",
        f"{imports}; {code}",
        str(runtime / bundle.IMPORTABLE),
        *arguments,
    ]


def gpu_driver(library_folders: Sequence[str] = _LIBRARY_FOLDERS) -> list[Mount]:
    """Shows the NVIDIA driver's libraries. No image has them, since they must match the kernel's module."""
    files = list(_DRIVER_PROGRAMS)
    for folder in map(Path, library_folders):
        if (folder / "libcuda.so.1").exists():
            files += (file for pattern in _DRIVER_LIBRARIES for file in folder.glob(pattern))
            break
    return [Mount(file.resolve(), _DRIVER / file.name) for file in files if file.is_file()]


def with_gpu_driver(variables: dict[str, str]) -> dict[str, str]:
    return variables | {
        name: os.pathsep.join(filter(None, (variables.get(name), str(_DRIVER))))
        for name in ("PATH", "LD_LIBRARY_PATH")
    }
