"""Says why a job cannot be saved, as far as that follows from its options and the machines."""

from collections.abc import Collection

from harvester.model import SAVES_PROCESSES, CheckpointMode, Gang, JobSpec, MachineInfo

_OTHER_METHODS = "if it can resume from its own files, use --checkpoint folder or files"


def why_unsavable(spec: JobSpec, machines: Collection[MachineInfo]) -> str:
    """Returns the cause and a next step, or nothing if the job may be saved on one of these machines.

    With no machines, only the causes that hold on every machine are known.
    """
    if spec.saving is CheckpointMode.OFF:
        return "it has --checkpoint off"
    if isinstance(spec.kind, Gang) and spec.saving is not CheckpointMode.FILES:
        return "a parallel job is saved only with --checkpoint files"
    if spec.is_savable_on_any_machine:
        return ""
    if spec.saving is CheckpointMode.FORCE:
        return "--checkpoint force is for a Python script with no wrapper around it; leave it out"
    if spec.gpus:
        return f"it uses a GPU and is not a Python script; {_OTHER_METHODS}"
    if not machines or any(SAVES_PROCESSES in machine.capabilities for machine in machines):
        return ""
    unable = f"{next(iter(machines)).name} cannot" if len(machines) == 1 else "no machine that fits it can"
    return f"it is not a Python script, and {unable} save other programs; {_OTHER_METHODS}"
