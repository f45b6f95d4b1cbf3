"""Lists the checkpoint methods. To add one, implement `CheckpointMethod` and list it here."""

from harvester.model import Capabilities, CheckpointMode, EndReason, Snapshot, is_python
from harvester.protocol.messages import Assignment
from harvester_agent.checkpointing.methods import process
from harvester_agent.checkpointing.methods.base import CheckpointMethod
from harvester_agent.checkpointing.methods.files import FilesMethod
from harvester_agent.checkpointing.methods.folder import FolderMethod
from harvester_agent.checkpointing.methods.frames import FramesMethod
from harvester_agent.checkpointing.methods.state import PYTHON, StateMethod
from harvester_agent.errors import AttemptAborted
from harvester_checkpoint import control

PROCESS = process.ProcessMethod()
FOLDER = FolderMethod()
FILES = FilesMethod()
STATE = StateMethod()
FRAMES = FramesMethod()

_BY_NAME = {method.name: method for method in (PROCESS, FOLDER, FILES, STATE, FRAMES)}
_CHOSEN_BY = {CheckpointMode.FILES: FILES, CheckpointMode.FOLDER: FOLDER}
ANNOUNCED_BY = {control.HELLO: STATE, control.WATCHING: FRAMES}
"""With one of these messages, a job's runtime says by which method the job can be saved."""


def capabilities(python_version: str, *, saves_processes: bool) -> Capabilities:
    """Returns what this machine offers to the snapshots of all methods."""
    return ((PYTHON, python_version), *(process.capabilities() if saves_processes else ()))


def of_snapshot(snapshot: Snapshot) -> CheckpointMethod:
    if snapshot.method not in _BY_NAME:
        raise AttemptAborted(EndReason.FAULT, f"its agent lacks the checkpoint method {snapshot.method!r}")
    return _BY_NAME[snapshot.method]


def resumes_by(method: CheckpointMethod, base: Snapshot | None) -> bool:
    return base is not None and of_snapshot(base) is method


def runs_under_engine(assignment: Assignment, *, saves_processes: bool) -> bool:
    """Says whether the job's init is the engine. A job that has a GPU would only be refused by it."""
    base = assignment.checkpoint
    spec = assignment.spec
    suits_it = spec.saving in (CheckpointMode.AUTO, CheckpointMode.PROCESS) and not spec.gpus
    if saves_processes and suits_it:
        return base is None or of_snapshot(base) in (PROCESS, STATE, FOLDER)
    if spec.saving is CheckpointMode.PROCESS or resumes_by(PROCESS, base):
        raise AttemptAborted(EndReason.FAULT, "its agent cannot save or resume processes")
    return False


def initial(assignment: Assignment, *, has_engine: bool) -> CheckpointMethod:
    """Returns the method that applies until the job's runtime announces one."""
    if assignment.checkpoint and assignment.checkpoint.has_memory:
        return of_snapshot(assignment.checkpoint)
    return PROCESS if has_engine else _CHOSEN_BY.get(assignment.spec.saving, STATE)


def frames_setting(assignment: Assignment, save_limit_s: float) -> str:
    """Tells the runtime whether to follow the job's frames. A wrapper would run again, so it may not."""
    base = assignment.checkpoint
    spec = assignment.spec
    if base and base.has_memory:
        uses_frames = of_snapshot(base) is FRAMES
    else:
        uses_frames = is_python(spec.command) and save_limit_s > 0
    if not uses_frames:
        return ""
    return control.FORCED_FRAMES if spec.saving is CheckpointMode.FORCE else control.FRAMES
