"""Writes the scripts through which a job runs Harvester's job-side modules as commands."""

import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from harvester.sandbox import bundle
from harvester_checkpoint.store import disk

FOLDER = "bin"


def write(modules: Mapping[str, str], control_folder: Path, runtime: Path, *, is_in_image: bool) -> None:
    """Each attempt gets new scripts, so a job that has moved runs its new machine's Python.

    `runtime` is as the guest will see it.
    """
    disk.remove(folder := control_folder / FOLDER)
    folder.mkdir()
    for name, module in modules.items():
        lines = (
            f"#!{_interpreter(is_in_image)}",
            "import sys",
            f"sys.path.append({str(runtime / bundle.IMPORTABLE)!a})",
            f"from {module} import main",
            "main()\n",
        )
        (folder / name).write_bytes(os.fsencode("\n".join(lines)))
        (folder / name).chmod(0o755)


def _interpreter(is_in_image: bool) -> str:
    """No shell comes in between, since `dash` would drop the functions that `bash` has exported."""
    if is_in_image:  # The agent's Python cannot run there.
        return "/usr/bin/env python3"
    if " " in sys.executable:
        return f"/usr/bin/env -S {shlex.quote(sys.executable)} -IS"
    return f"{sys.executable} -IS"
