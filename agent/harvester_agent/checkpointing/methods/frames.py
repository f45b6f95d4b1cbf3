"""An unchanged Python script is saved by its frames and objects, and resumes between two of its lines."""

import signal
from pathlib import Path

from harvester.model import AttemptEnd, Capabilities, EndReason, JobSpec, Snapshot
from harvester.sandbox import bundle
from harvester_agent.checkpointing.methods.base import CheckpointMethod, JobExit
from harvester_agent.checkpointing.methods.state import python_requirement
from harvester_agent.processes.tree import exit_code
from harvester_checkpoint import control

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL)


class FramesMethod(CheckpointMethod):
    name = "frames"
    saves_memory = True
    is_transparent = True
    starts_with_scratch = True

    def signal_for(self, spec: JobSpec) -> str:
        return control.SIGNAL

    def requirements(self, spec: JobSpec, snapshot: Snapshot) -> Capabilities:
        return python_requirement(spec, snapshot)

    def resume_command(self, command: list[str], runtime: Path) -> list[str]:
        python, *arguments = command
        return [python, *bundle.resuming_arguments(arguments, runtime)]

    def may_start_early(self, *, is_contained: bool) -> bool:
        return True  # Until it gets its files, the process only imports libraries.

    def explain_exit(self, spec: JobSpec, job_exit: JobExit) -> AttemptEnd:
        code, how = exit_code(job_exit.status)
        if job_exit.was_loading:
            return AttemptEnd(EndReason.UNLOADABLE, detail=how or f"Python exited with {code}")
        crash = f"signal {-job_exit.status}" if -job_exit.status in _CRASHES else ""
        return AttemptEnd(EndReason.EXIT, code, how, raised=(job_exit.raised or crash) if code else "")
