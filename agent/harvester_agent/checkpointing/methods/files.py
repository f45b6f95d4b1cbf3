"""With `--checkpoint files`, a program gets a signal, writes its own checkpoint, and exits with 85."""

from harvester.model import AttemptEnd, EndReason, JobSpec
from harvester_agent.checkpointing.methods.base import CheckpointMethod, JobExit
from harvester_agent.processes.tree import exit_code
from harvester_checkpoint.control import SAVED_EXIT_CODE


class FilesMethod(CheckpointMethod):
    name = "files"
    saves_memory = False
    starts_among_inputs = False
    starts_with_scratch = True

    def signal_for(self, spec: JobSpec) -> str:
        return spec.checkpoint_signal

    def has_saved_itself(self, exit_code: int) -> bool:
        return exit_code == SAVED_EXIT_CODE

    def explain_exit(self, spec: JobSpec, job_exit: JobExit) -> AttemptEnd:
        if not job_exit.was_asked_to_save:
            return super().explain_exit(spec, job_exit)
        code, _ = exit_code(job_exit.status)
        detail = f"after {spec.checkpoint_signal} it exited with {code}, not {SAVED_EXIT_CODE}"
        return AttemptEnd(EndReason.UNSAVED, detail=detail)
