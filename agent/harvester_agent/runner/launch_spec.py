"""Builds what one guest sees: its folders, its command line and its variables."""

import os
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from harvester.host.paths import SYSTEM_FOLDERS
from harvester.jobs.item_command import ItemCommand
from harvester.model import (
    PATH_VARIABLE,
    PREFIXES_MAX,
    RESTART_FILE_VARIABLE,
    RESTARTS_VARIABLE,
    Calls,
    is_python,
)
from harvester.protocol.messages import Assignment
from harvester.sandbox import bundle
from harvester_agent import supervisor
from harvester_agent.checkpointing import engine, methods
from harvester_agent.environments.base import ProvidedEnvironment
from harvester_agent.environments.image_provider import has_program
from harvester_agent.environments.pythons import OWN, Python
from harvester_agent.isolation.sandbox import (
    LOCAL_SOFTWARE,
    OWN_FOLDERS,
    SYSTEM_PATH,
    ImageRoot,
    LaunchCommand,
    Mount,
    SandboxSpec,
    found_by_shell,
    in_folder,
    in_place,
    inherited_variables,
    scratch_variables,
)
from harvester_agent.metrics.gpus import Gpu, devices_for
from harvester_agent.processes import cpu_affinity
from harvester_agent.processes.tree import ExecSetting
from harvester_agent.runner import entry_points, image_launch, login_environment, ranks
from harvester_agent.runner.host_config import HostConfig
from harvester_agent.runner.locales import Locales
from harvester_agent.runner.programs import GuestPrograms
from harvester_agent.runner.task_files import scratch
from harvester_agent.runner.workspace import RESTART_FILE, SHARED_MEMORY, TEMPORARY, Workspace
from harvester_checkpoint import control
from harvester_checkpoint.process.plan import Plan

_MACHINE_FILE = "machine"
_HOME_VARIABLES = ("HOME", "USERPROFILE") if sys.platform == "win32" else ("HOME",)


class Order(NamedTuple):
    """How one task's command is started. A batch worker is sent these."""

    command: list[str]
    variables: dict[str, str]
    folder: str = ""
    """The command starts here, and not at the top of the job's folder."""
    joins_streams: bool = False


class LaunchSpecBuilder:
    def __init__(
        self,
        assignment: Assignment,
        host_config: HostConfig,
        workspace: Workspace,
        machine: str,
        environment: ProvidedEnvironment,
        gpus: Sequence[Gpu],
        locales: Locales,
    ) -> None:
        self._locales = locales
        self._environment = environment
        self._assignment = assignment
        self._spec = assignment.spec
        self._isolation = host_config.isolation
        self._workspace = workspace
        self._machine = machine
        self._gpus = gpus
        for folder in (workspace.work, workspace.home, workspace.packages):
            self._isolation.give(folder)  # What is unpacked there takes the folder's owner.
        self._mounts = [in_place(share.path, writable=share.writable) for share in host_config.shares]
        self._shares = [str(share.path) for share in host_config.shares]
        self.has_engine = methods.runs_under_engine(assignment, saves_processes=host_config.saves_processes)
        self._image = environment.image_root
        runs_own_python = (self.has_engine or self._spec.entry_points) and not self._image
        own_python = map(in_place, OWN.folders if runs_own_python else ())
        self._mounts += dict.fromkeys((*environment.mounts, *own_python))
        if self._image and gpus:
            self._mounts += image_launch.gpu_driver()
        self._runtime = self._add(host_config.runtime, OWN_FOLDERS / "runtime")
        self._packages = self._add(workspace.packages, OWN_FOLDERS / "packages")
        self._control = self._add(workspace.control, OWN_FOLDERS / "control")
        for name in (control.FLAG_FILE, control.IMAGE_PIPE):
            self._add(workspace.control / name, OWN_FOLDERS / "control" / name, writable=True)
        self._temporary = self._add(workspace.temporary, TEMPORARY, writable=True)
        self._home = self._add(workspace.home, OWN_FOLDERS / "home", writable=True)
        self._add(workspace.shared_memory, SHARED_MEMORY, writable=True)
        self.python = self._spec.python or environment.interpreter

        base = assignment.checkpoint
        preferred = Path(base.folder if base else self._spec.folder)
        can_be_placed = self._isolation.can_place_folder(preferred, self._mounts, self._image)
        self.folder = preferred if can_be_placed else workspace.usual_work
        self._subfolder = self.folder / self._spec.subfolder
        self._environment = environment.for_job(self._subfolder, self._home)
        python = environment.host_python
        self.python_prefixes = self._show_python_where_it_was(python) if python and self.has_engine else ()
        self.programs = GuestPrograms(
            self._spec,
            environment,
            workspace,
            folder=self.folder,
            packages=self._packages,
            control=self._control,
        )
        places = (
            str(self.folder),
            str(self._home),
            str(self._temporary),
            str(self._runtime / bundle.LIBRARIES),
        )
        if modules := self._spec.entry_points:
            entry_points.write(modules, workspace.control, self._runtime, is_in_image=bool(self._image))
        (workspace.control / _MACHINE_FILE).write_text(machine, encoding="utf-8")
        workspace.write_runtime_config(
            control.RuntimeConfig(
                *places,
                "" if self.has_engine else methods.frames_setting(assignment, host_config.save_limit_s),
                host_config.save_limit_s,
                greets=not self.has_engine or methods.resumes_by(methods.STATE, base),
            )
        )

    def confine(self, command: Sequence[str], variables: dict[str, str], folder: str = "") -> LaunchCommand:
        """Plans the start of one of the job's programs, which lies in its image if it has one."""
        if folder and sys.platform == "win32":
            return structs.replace(self._confine(command, variables), folder=Path(folder))
        if not self._image:
            return self._confine(in_folder(command, folder) if folder else command, variables)
        control_folder = Mount(self._workspace.control, self._control)
        entering = image_launch.start(command, variables, folder, control_folder, self._runtime)
        return self._confine(entering, inherited_variables(1))

    def _confine(self, command: Sequence[str], variables: dict[str, str]) -> LaunchCommand:
        folder = Mount(self._workspace.work, self.folder, writable=True, is_its_own=True)
        links = self._links()
        self._workspace.clear_way_to((*(mount.target for mount in (*self._mounts, folder)), *dict(links)))
        sandbox = SandboxSpec(
            self._mounts,
            folder,
            self._spec.network,
            devices_for(self._gpus),
            is_reachable=self._spec.is_reachable,
            listening=ranks.listening(self._assignment),
            links=links,
            image=ImageRoot(self._image, self._outer_mounts) if self._image else None,
        )
        return self._isolation.confine(sandbox, command, variables)

    @property
    def _outer_mounts(self) -> list[Mount]:
        """Returns what our own program needs until it enters the job's image."""
        ours = (mount for mount in self._mounts if mount.target in (self._runtime, self._control))
        return [*map(in_place, OWN.folders), *ours]

    def start(self, item_command: ItemCommand, control_pipes: str) -> LaunchCommand:
        command, variables, folder, _ = self.order_for(item_command)
        if self._spec.saving.has_runtime:
            pid = self._isolation.main_pid or supervisor.OWN_PID
            variables[control.VARIABLE] = f"{pid}:{control_pipes}:{self._control}"
        if base := self._assignment.checkpoint:
            command = methods.of_snapshot(base).resume_command(command, self._runtime)
        if self.has_engine:
            return self._start_engine(command, variables, folder, control_pipes)
        return self.confine(command, variables, folder)

    def exec_setting(self, item_command: ItemCommand) -> ExecSetting:
        variables = item_command.environment(self._variables)
        return ExecSetting(
            self.folder, variables, image_launch.start_exec(self._runtime) if self._image else ()
        )

    def start_worker(self, pipes: str) -> LaunchCommand:
        self._workspace.clear_temporary()
        channel = f"{pipes}:{self._control}"
        if self._image and not isinstance(self._spec.kind, Calls):
            return self._confine(image_launch.start_worker(channel, self._runtime), inherited_variables(1))
        arguments = bundle.worker_arguments(self._spec, self._runtime, channel)
        return self.confine([self.python, *arguments], self._variables)

    def order_for(self, item_command: ItemCommand) -> Order:
        command = list(item_command.command)
        if is_python(command) and not self._is_in_image(command[0]):
            command = [self.python, *bundle.python_arguments(command)]
        else:
            command[0] = self.programs.locate(command[0], self._shares)
        variables = item_command.environment(self._variables)
        if (setup := item_command.setup) is None:
            return Order(command, variables)
        if self._spec.folder and str(self.folder) != self._spec.folder:
            command = list(map(self._as_seen, command))
            given = variables.keys() & {*self._spec.env, *setup.variables}
            variables |= {name: self._as_seen(variables[name]) for name in given}
        folder = str(self._temporary / scratch.FOLDER if setup.scratch else self.folder / setup.folder)
        variables |= dict.fromkeys(("PWD", *(setup.scratch.variables if setup.scratch else ())), folder)
        return Order(command, variables, folder, setup.joins_streams)

    def _as_seen(self, text: str) -> str:
        """Translates a path in the submitter's folder, for a job that has its copy at another path."""
        inner = text.removeprefix(self._spec.folder)
        return f"{self.folder}{inner}" if inner != text and inner[:1] in ("", "/", "\\") else text

    def _is_in_image(self, python: str) -> bool:
        """An image may have both `python` and `python3`, as different versions."""
        if not self._image or self._spec.python or python.endswith(".py"):
            return False
        return has_program(self._image, self._variables["PATH"], python)

    def _start_engine(
        self, command: list[str], variables: dict[str, str], folder: str, pipes: str
    ) -> LaunchCommand:
        prefix = str(self._environment.prefix.target) if self._environment.prefix else ""
        plan = Plan(
            command if self._image else found_by_shell(command),
            variables,
            is_resuming=methods.resumes_by(methods.PROCESS, self._assignment.checkpoint),
            has_network=self._spec.network,
            own_folders=list(map(str, (self.folder, self._home, self._temporary, SHARED_MEMORY))),
            shares=self._shares,
            environment="/" if self._image else prefix,
            is_early=self._assignment.prepared,
            has_image=bool(self._image),
            folder=folder,
        )
        start = engine.start(plan, self._workspace.control, self._runtime, f"{pipes}:{self._control}")
        launch_command = self._confine(start, inherited_variables(1))
        launch_command.has_engine = True
        return launch_command

    def _show_python_where_it_was(self, python: Python) -> tuple[tuple[str, str], ...]:
        """Has a resumed job find this machine's Python at the paths that its earlier ones had.

        Returns all of those paths, with this machine's.
        """
        base = self._assignment.checkpoint
        earlier = base.python_prefixes if base else ()
        for prefixes in earlier:
            for old, new in zip(map(Path, prefixes), python.prefixes, strict=True):
                for folder in (each for each in python.folders if each.is_relative_to(new)):
                    target = old / folder.relative_to(new)
                    if self._may_mount_at(target):
                        self._mounts.append(Mount(folder, target))
        own, standard = map(str, python.prefixes)
        return tuple(dict.fromkeys((*earlier, (own, standard))))[:PREFIXES_MAX]

    def _may_mount_at(self, target: Path) -> bool:
        """Another agent has named the path, and the job's folder may hold links that lead anywhere."""
        is_taken = any(
            map(target.is_relative_to, (*SYSTEM_FOLDERS, self.folder))
        ) or self.folder.is_relative_to(target)
        return not is_taken and self._isolation.can_place_folder(target, self._mounts)

    def _links(self) -> list[tuple[Path, Path]]:
        """No link lies behind another, since whatever makes it would follow that one out of the sandbox."""
        asked_for = {Path(path): self.folder / place for path, place in self._spec.links.items()}
        wanted = self.programs.aliases | asked_for
        allowed = {path: target for path, target in wanted.items() if self._may_link_at(path)}
        return [(path, target) for path, target in allowed.items() if allowed.keys().isdisjoint(path.parents)]

    def _may_link_at(self, path: Path) -> bool:
        """What the machine shows at a path stays, unless that is where people install their own software."""
        if not path.is_absolute() or ".." in path.parts:  # The checks below go by a path's names alone.
            return False
        shown = (self.folder, *(mount.target for mount in self._mounts if not mount.is_its_own))
        if any(path.is_relative_to(each) or each.is_relative_to(path) for each in shown):
            return False
        is_local_software = any(folder in path.parents for folder in LOCAL_SOFTWARE)
        return self._isolation.has_own_paths and (is_local_software or self._may_mount_at(path))

    def _add(self, source: Path, preferred: Path, *, writable: bool = False) -> Path:
        self._mounts.append(
            Mount(source, self._isolation.place(source, preferred), writable, is_its_own=True)
        )
        return self._mounts[-1].target

    @cached_property
    def _variables(self) -> dict[str, str]:
        spec = self._spec
        job = self._assignment.key.job
        in_project = (self._subfolder / path for path in (spec.environment.paths if spec.environment else ()))
        importable = (
            self._runtime / bundle.IMPORTABLE,
            spec.env.get("PYTHONPATH", self._environment.variables.get("PYTHONPATH")),
            *in_project,
            self._packages,
        )
        programs = self.programs
        own_commands = [self._control / entry_points.FOLDER] if spec.entry_points else []
        own_commands += programs.first_on_path
        first_on_path = (os.path.dirname(spec.python),) if spec.python else self._environment.path
        rest_of_path = _joined(self._packages / "bin", *programs.system_path)
        login = login_environment.variables(self._assignment, self.folder)
        if self._image:
            rest_of_path = self._environment.variables["PATH"]
            login = image_launch.login_variables(login)
        variables = {
            **login,
            **cpu_affinity.variables(spec.cpus),
            **scratch_variables(self._temporary),
            **dict.fromkeys(_HOME_VARIABLES, str(self._home)),
            **self._environment.variables,
            "PATH": _joined(*own_commands, *first_on_path, rest_of_path),
            "PYTHONHASHSEED": str(int(job[:8], 16)),  # So that sets keep their order over a move.
            "PYTHONUNBUFFERED": "1",
            **ranks.variables(self._assignment),
            **spec.env,
            "PYTHONPATH": _joined(*importable),
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in self._gpus),
            "HARVESTER_FOLDER": str(self._subfolder),
            "HARVESTER_JOB": job,
            "HARVESTER_MACHINE": self._machine,
            "HARVESTER_MACHINE_FILE": str(self._control / _MACHINE_FILE),
        }
        if spec.may_ask_to_restart:
            variables[RESTART_FILE_VARIABLE] = str(self._temporary / RESTART_FILE)
        if self._assignment.restarts:
            variables[RESTARTS_VARIABLE] = str(self._assignment.restarts)
        if own_commands:
            own = (folder for folder in first_on_path if folder not in SYSTEM_PATH.split(os.pathsep))
            variables[PATH_VARIABLE] = _joined(*own_commands, *own)
        if programs.library_path:
            variables["LD_LIBRARY_PATH"] = _joined(*programs.library_path, variables.get("LD_LIBRARY_PATH"))
        if self._image:
            return image_launch.with_gpu_driver(variables) if self._gpus else variables
        return self._locales.apply(variables, self._runtime)


def public_mounts(environment: ProvidedEnvironment) -> list[Mount]:
    """Returns the folders of programs and libraries that a guest sees under bubblewrap."""
    if environment.image_root:
        return [Mount(environment.image_root, Path("/"))]
    return [in_place(Path("/usr")), *environment.mounts]


def _joined(*paths: str | Path | None) -> str:
    return os.pathsep.join(map(str, filter(None, paths)))
