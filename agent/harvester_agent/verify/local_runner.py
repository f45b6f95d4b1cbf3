"""Runs a job's attempts on this machine, with the agent's runner but no sandbox or coordinator."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.host.inbox import Inbox
from harvester.jobs import changes
from harvester.model import (
    STREAMS,
    AttemptEnd,
    AttemptKey,
    CheckpointMode,
    EndReason,
    JobSpec,
    Snapshot,
    Stream,
)
from harvester.protocol.messages import Assignment
from harvester.protocol.transfer import Transfer
from harvester.sandbox import bundle
from harvester_agent import supervisor
from harvester_agent.checkpointing import engine, methods
from harvester_agent.core import actions, events
from harvester_agent.core.actions import AttemptAction
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import (
    Isolation,
    LaunchCommand,
    found_by_shell,
    inherited_variables,
    scratch_variables,
)
from harvester_agent.processes import new_tree
from harvester_agent.processes.tree import ResourceLimits
from harvester_agent.runner.attempt_store import AttemptStore
from harvester_agent.runner.host_config import why_engine_fails
from harvester_agent.runner.output_spool import OutputLimit
from harvester_agent.runner.process_runner import ProcessRunner
from harvester_agent.runner.staging import Stager
from harvester_agent.runner.workspace import SHARED_MEMORY, TEMPORARY, Workspace
from harvester_checkpoint import control
from harvester_checkpoint.process.plan import MAIN_PID, Plan
from harvester_checkpoint.store import manifest, trees
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_checkpoint.store.manifest import Manifest

_SAVE_LIMIT_S = 30.0
_UNLIMITED = 1 << 60
_LIMITS = ResourceLimits(threads_max=1 << 20, memory_bytes=0, cgroups={}, has_low_priority=False)
_NAME = "0" * 8
"""This stands for the ids of the home and the job."""


class RunResult(NamedTuple):
    stdout: bytes
    stderr: bytes
    exit_code: int
    files: dict[str, object]


@dataclass
class MigrationTrace:
    """What became of the moves of one run."""

    moves: int = 0
    method: str | None = None
    """This method made the last checkpoint."""
    refusal: str = ""
    dropped: str = ""
    failure: str = ""
    """If a checkpoint did not load, this says why."""


class Observer:
    """Is told what becomes of a job. This one never has the job saved."""

    count_to = 0
    """The script counts this many safe points, and reports the number then and when it is saved or ends."""
    uses_frames = True

    def on_ready(self, attempt: "LocalAttempt", *, is_transparent: bool) -> None:
        pass

    def on_started(self, attempt: "LocalAttempt") -> None:
        """The job is at work, and its method can save it at any instant."""

    def on_checkpoint(self, attempt: "LocalAttempt", stats: events.CheckpointStats) -> None:
        """The job has been saved, and runs on."""

    def on_saved(self) -> None:
        """The job has been saved in order to move."""

    def on_count(self, points: int) -> bool:
        """Returns whether the script is to be saved at this safe point."""
        return False

    def on_refusal(self, attempt: "LocalAttempt", why: str) -> None:
        pass


class LocalAttempt:
    """One running attempt. It is ended as soon as it has been saved in order to move."""

    def __init__(self, key: AttemptKey, observer: Observer) -> None:
        self.orders: Inbox[AttemptAction] = Inbox()
        self.checkpoint: Snapshot | None = None
        self.key = key
        self._observer = observer
        self._timers: list[threading.Timer] = []

    def ask_to_save_in(self, seconds: float, *, runs_on: bool = False) -> None:
        timer = threading.Timer(seconds, self.orders.put, [actions.AskToSave(self.key, runs_on)])
        self._timers.append(timer)
        timer.start()

    def handle(self, event: events.Event) -> None:
        match event:
            case events.RuntimeReady(is_transparent=is_transparent):
                self._observer.on_ready(self, is_transparent=is_transparent)
            case events.SaveFailed(why=why):
                self._observer.on_refusal(self, why)
            case events.Saved(runs_on=True, stats=stats):
                self._observer.on_checkpoint(self, stats)
            case events.Saved(snapshot=snapshot):
                self.checkpoint = snapshot
                self._observer.on_saved()
                self.orders.put(actions.Kill(self.key, AttemptEnd(EndReason.MIGRATE)))

    def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
            timer.join()
        self.orders.close()


class LocalRunner:
    """Runs one job many times. Every run has the same paths, since a job may print them."""

    def __init__(
        self, root: Path, selection: InputSelection, python: str | None, mode: CheckpointMode
    ) -> None:
        """`python` runs the command, if that is a Python script."""
        self.has_network = False
        """Under the engine a job has only a loopback device, as in a pool, unless this is set."""
        self.shares = ["/"]
        """The job stays on this machine, so the files that it uses outside its folders need not be copied."""
        self.ended_at = 0.0
        self._root = root
        self.workspace = Workspace(AttemptKey(_NAME, _NAME, 0, 0), root=root)
        """Every attempt has its folders at these paths."""
        self._command = (
            [python, *bundle.python_arguments(selection.command)] if python else list(selection.command)
        )
        self._frames = control.FORCED_FRAMES if mode is CheckpointMode.FORCE else control.FRAMES
        self._runtime = bundle.install(root / "runtime")
        self._seed = os.environ.get("PYTHONHASHSEED", str(int.from_bytes(os.urandom(3)) + 1))
        self._venvs = [mark.parent for mark in selection.root.glob("*/pyvenv.cfg")]
        """These are not copied, and the job finds links to them."""
        self._inputs = ChunkStore(root / "inputs")
        files = ((found, trees.describe(found, self._inputs.put)) for found in selection.found.values())
        listed = manifest.dump(Manifest(trees.with_hard_links(files)), self._inputs.put)
        self._spec = JobSpec(selection.command, listed, saving=mode)
        wants_engine = mode in (CheckpointMode.AUTO, CheckpointMode.PROCESS)
        self.why_no_engine = why_engine_fails(Isolation(), self._runtime) if wants_engine else ""
        self.has_engine = wants_engine and not self.why_no_engine
        self._attempts = root / "attempts"
        self.last_attempt = AttemptStore(self._attempts, AttemptKey(_NAME, _NAME, 0, 0))
        """This holds the output of the last attempt, and the chunks that the next one starts from."""
        self._attempt_number = 0
        self._output: dict[Stream, bytes] = {}
        self._files: dict[str, object] = {}

    def run_plainly(self) -> RunResult:
        """Runs the job with none of Harvester's code inside it."""
        return self.run_to_end(None, MigrationTrace())

    def run_to_end(self, observer: Observer | None, trace: MigrationTrace) -> RunResult:
        """Runs the job, and resumes it whenever the observer has had it saved."""
        self.begin_run()
        checkpoint = None
        while isinstance(end := self.run_attempt(observer, checkpoint), Snapshot):
            checkpoint = end
            trace.moves += 1
            trace.method = checkpoint.method
            trace.dropped = checkpoint.dropped or trace.dropped
        if end.by is EndReason.UNLOADABLE:
            trace.moves -= 1
            trace.failure = end.detail
        elif end.by is EndReason.UNSAVED:
            trace.refusal = end.detail
        return self.result(end)

    def begin_run(self) -> None:
        self.last_attempt.remove()
        self._attempts.mkdir(exist_ok=True)
        self._attempt_number = 0
        self._output = dict.fromkeys(STREAMS, b"")
        self._files = {}

    def run_attempt(self, observer: Observer | None, base: Snapshot | None) -> Snapshot | AttemptEnd:
        """Runs the job, from a checkpoint if one is given, until it has been saved or has ended."""
        self._attempt_number += 1
        key = replace(self.last_attempt.key, attempt=self._attempt_number)
        spec = self._spec if observer or self.has_engine else replace(self._spec, saving=CheckpointMode.OFF)
        assignment = Assignment(key, spec, "", base, quota_bytes=_UNLIMITED)
        store = self.last_attempt
        for stream in STREAMS:
            (store.path / stream).unlink(missing_ok=True)
        workspace = Workspace(key, root=self._root)
        stager = Stager(store.open_store(), workspace, _UNLIMITED)
        with closing(LocalAttempt(key, observer or Observer())) as attempt:
            try:
                ending = self._run(assignment, attempt, observer, store, workspace, stager)
            except AttemptAborted as error:
                ending = error.ending
            finally:
                self.ended_at = time.monotonic()
                workspace.remove()
        if kept := attempt.checkpoint or ending.result:
            self._keep(kept, store)
        return attempt.checkpoint or ending

    def result(self, end: Snapshot | AttemptEnd) -> RunResult:
        """Returns the output of all of the run's attempts, with the files and the exit code of the last."""
        assert isinstance(end, AttemptEnd)
        if end.by not in (EndReason.EXIT, EndReason.UNLOADABLE, EndReason.UNSAVED):
            raise HarvesterError(f"the job could not be run here: {end.detail}")
        return RunResult(self._output["stdout"], self._output["stderr"], end.exit_code or 0, self._files)

    def _run(
        self,
        assignment: Assignment,
        attempt: LocalAttempt,
        observer: Observer | None,
        store: AttemptStore,
        workspace: Workspace,
        stager: Stager,
    ) -> AttemptEnd:
        transfer = _TransferFromStore(self._inputs)
        stager.fetch_files(assignment, transfer)
        workspace.create()
        stager.fetch_memory(transfer)
        stager.unpack(str(workspace.work), python="own")
        for venv in self._venvs:
            workspace.add_alias(Path(venv.name), venv)
        runner = ProcessRunner(
            assignment,
            store,
            workspace,
            stager,
            new_tree(),
            OutputLimit(assignment, store.path, _UNLIMITED),
            attempt.orders,
            attempt.handle,
            on_output=lambda: None,
            check_disk=lambda: None,
            prepare=lambda pipes: (self._launch_command(assignment, observer, workspace, pipes), _LIMITS),
            has_engine=self.has_engine,
        )
        if observer:
            runner.on_safe_points_counted = lambda points: observer.on_count(int(points))
            runner.on_started = lambda: observer.on_started(attempt)
        with closing(runner):
            attempt.orders.put(actions.Proceed(assignment.key))
            return runner.run()

    def _launch_command(
        self, assignment: Assignment, observer: Observer | None, workspace: Workspace, pipes: str
    ) -> LaunchCommand:
        """Gives the job the user's own variables and programs, where an agent would give it a sandbox's."""
        importable = (str(self._runtime / bundle.IMPORTABLE), os.environ.get("PYTHONPATH"))
        variables = {
            name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY")
        }
        variables |= scratch_variables(workspace.temporary)
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, importable))
        variables["PYTHONHASHSEED"] = self._seed
        variables["PYTHONUNBUFFERED"] = "1"
        variables["UV_NO_SYNC"] = (
            "1"  # Or `uv run` would install the scratch copy into the user's environment.
        )
        base = assignment.checkpoint
        config = control.RuntimeConfig(
            work=str(workspace.work),
            home=str(workspace.home),
            temporary=str(workspace.temporary),
            libraries=str(self._runtime / bundle.LIBRARIES),
            frames=self._frames if observer and observer.uses_frames and not self.has_engine else "",
            save_limit_s=_SAVE_LIMIT_S,
            count_to=observer.count_to if observer else 0,
            greets=not self.has_engine or methods.resumes_by(methods.STATE, base),
        )
        workspace.write_runtime_config(config)
        if observer and assignment.spec.saving.has_runtime:
            pid = MAIN_PID if self.has_engine else supervisor.OWN_PID
            variables[control.VARIABLE] = f"{pid}:{pipes}:{workspace.control}"
        command = (
            methods.of_snapshot(base).resume_command(self._command, self._runtime) if base else self._command
        )
        if not self.has_engine:
            return LaunchCommand(command, variables, workspace.work)
        variables["TMPDIR"] = str(TEMPORARY)
        variables["HOME"] = str(workspace.home)
        scratch = [
            (str(workspace.temporary), str(TEMPORARY)),
            (str(workspace.shared_memory), str(SHARED_MEMORY)),
        ]
        needed = (
            str(self._root),
            command[0],
            *map(str, self._venvs),
            *variables["PATH"].split(":"),
            *variables["PYTHONPATH"].split(":"),
        )
        job_plan = Plan(
            found_by_shell(command),
            variables,
            is_resuming=methods.resumes_by(methods.PROCESS, base),
            has_network=self.has_network,
            own_folders=[str(workspace.work), str(workspace.home), str(TEMPORARY), str(SHARED_MEMORY)],
            shares=self.shares,
            mounts=[*scratch, *((top, top) for top in _hidden_by_scratch((*needed, sys.executable)))],
            is_trial=True,
        )
        start = engine.start(job_plan, workspace.control, self._runtime, f"{pipes}:{workspace.control}")
        return LaunchCommand(start, inherited_variables(1), workspace.work, has_engine=True)

    def _keep(self, snapshot: Snapshot, store: AttemptStore) -> None:
        for stream, length in snapshot.output_bytes.items():
            if length:
                self._output[stream] += (store.path / stream).read_bytes()[:length]
        entries = manifest.load(snapshot.manifest, store.open_store().get).entries
        self._files = {os.fsdecode(entry.path): changes.content_of(entry) for entry in entries}


def _hidden_by_scratch(paths: Iterable[str]) -> list[str]:
    """Returns the folders at the top of /tmp that hold these paths, which the job's own /tmp would hide."""
    inside = (Path(path).parts[:3] for path in paths if Path(path).is_relative_to(TEMPORARY))
    return sorted({str(Path(*parts)) for parts in inside if len(parts) == 3 and Path(*parts).is_dir()})


class _TransferFromStore(Transfer):
    """Stands in for the connection to a coordinator."""

    def __init__(self, store: ChunkStore) -> None:
        self._store = store

    def fetch(
        self, chunks: Mapping[bytes, int], *, are_arrivals: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        return ((digest, self._store.get(digest)) for digest in chunks)
