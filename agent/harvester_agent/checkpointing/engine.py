"""Builds the command lines that run the engine of the process method, with the agent's own Python."""

import platform
import sys
from pathlib import Path

from harvester.sandbox import bundle
from harvester_checkpoint.process import plan

IS_FOR_THIS_SYSTEM = sys.platform == "linux" and platform.machine() == "x86_64" and sys.maxsize > 1 << 32


def start(job_plan: plan.Plan, control_folder: Path, runtime: Path, channel: str) -> list[str]:
    """Leaves a plan in the control folder. `runtime` and `channel` are as the guest will see them."""
    (control_folder / plan.FILE_NAME).write_bytes(job_plan.encode())
    return [*_running("init", runtime), channel]


def self_check(runtime: Path) -> list[str]:
    return _running("self_check", runtime)


def _running(module: str, runtime: Path) -> list[str]:
    code = (
        "import sys; sys.path.append(sys.argv[1]); "
        f"from harvester_checkpoint.process.{module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, str(runtime / bundle.IMPORTABLE)]
