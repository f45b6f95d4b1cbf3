"""Sets up what all of an agent's guests share, once at its start."""

import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harvester.config.agent import AgentSettings, SharedFolder
from harvester.sandbox import bundle
from harvester_agent.checkpointing import engine
from harvester_agent.environments.cache import EnvironmentCache
from harvester_agent.environments.pythons import OWN
from harvester_agent.environments.setup_commands import SetupRunner
from harvester_agent.isolation import detect
from harvester_agent.isolation.cgroups import Cgroups
from harvester_agent.isolation.sandbox import ImageRoot, Isolation, Mount, SandboxSpec, in_place
from harvester_agent.metrics.gpus import Gpus
from harvester_agent.processes import new_tree
from harvester_agent.processes.tree import ResourceLimits, TreeFault
from harvester_agent.runner import image_launch, workspace

NO_PROCESS_METHOD = "only some Python scripts move from here by themselves"
_THREADS_PER_PROCESS = 8
_MEMORY_HEADROOM = 1.25
_MEMORY_SLACK_BYTES = 64 << 20

_log = logging.getLogger(__name__)


class HostConfig(NamedTuple):
    isolation: Isolation
    runtime: Path
    attempts_folder: Path
    environments: EnvironmentCache
    shares: Sequence[SharedFolder]
    cgroups: Cgroups
    gpus: Gpus
    processes_max: int
    disk_bytes_max: int
    save_limit_s: float
    offers_network: bool
    why_processes_are_not_saved: str
    """This is empty where the process method works."""
    runs_images: bool

    @classmethod
    def set_up(cls, data: Path, settings: AgentSettings) -> "HostConfig":
        cgroups = Cgroups(data)  # Before any child is started.
        cgroups.remove_leftovers()
        os.umask(0o022)  # A guest's own account must be able to read its environment.
        (attempts_folder := data / "runs").mkdir(mode=0o700, exist_ok=True)
        installed = bundle.install(data / "runtime")
        isolation, why_not = find_isolation(settings, (data.parent, data), installed)
        limits = "cgroups and sampling" if cgroups.parents else "sampling"
        _log.info("isolation: %s; limits: by %s", isolation.level, limits)
        if why_not:
            _log.warning("%s: %s", NO_PROCESS_METHOD, why_not)
        environments = EnvironmentCache(settings.cache_folder or data / "cache", settings)
        shares = [share for share in settings.share or () if share.is_usable]
        for missing in set(settings.share or ()) - set(
            shares
        ):  # Its server may be down, and other jobs can run.
            _log.warning("%s is not shared: there is no such folder, or it is closed to the agent", missing)
        for share in shares:
            isolation.admit(share.path, writable=share.writable)
        offers_network = detect.offers_network(isolation, settings)
        maximums = settings.max_processes, settings.max_disk, settings.save_limit
        return cls(
            isolation,
            installed,
            attempts_folder,
            environments,
            shares,
            cgroups,
            Gpus(),
            *maximums,
            offers_network,
            why_not,
            runs_images=not why_not or _can_enter_images(isolation, installed),
        )

    @property
    def saves_processes(self) -> bool:
        return not self.why_processes_are_not_saved

    def with_limits(self, settings: AgentSettings) -> "HostConfig":
        """Returns what the guests that come from now on share, once the settings have changed."""
        self.environments.use_settings(settings)
        return self._replace(
            processes_max=settings.max_processes,
            disk_bytes_max=settings.max_disk,
            save_limit_s=settings.save_limit,
        )

    def limits(self, memory_bytes: int) -> ResourceLimits:
        threads = _THREADS_PER_PROCESS * self.processes_max
        memory = int(memory_bytes * _MEMORY_HEADROOM) + _MEMORY_SLACK_BYTES
        groups = self.cgroups.for_guest(memory, threads)
        return ResourceLimits(threads, memory, groups, shared_cgroup=self.cgroups.shared_with_settings)


def find_isolation(
    settings: AgentSettings, agents_folders: Sequence[Path], runtime: Path
) -> tuple[Isolation, str]:
    """Returns the best level that works, and why processes cannot be saved under it, if they cannot."""
    why_not = {}

    def try_level(level: Isolation) -> str | None:
        if level.has_own_paths:
            why_not[level] = why_engine_fails(level, runtime)
            if not why_not[level]:
                return None
        listing = "import os, sys; os.listdir(sys.argv[1])"
        return _try(level, runtime, [sys.executable, "-I", "-S", "-c", listing, str(runtime)])

    chosen = detect.choose(settings, agents_folders, try_level)
    return chosen, why_not.get(chosen, "saving processes takes bubblewrap")


def why_engine_fails(isolation: Isolation, runtime: Path) -> str:
    """Tries the engine of the process method under a level of isolation. Returns nothing if it works."""
    if not engine.IS_FOR_THIS_SYSTEM:
        return "saving processes takes Linux on x86-64"
    trouble = _try(isolation, runtime, engine.self_check(runtime))
    return f"this kernel or sandbox does not let processes be saved ({trouble})" if trouble else ""


def _can_enter_images(isolation: Isolation, runtime: Path) -> bool:
    """Tries it with an empty image. Some security modules leave a sandbox no capability at all."""
    if not isolation.has_own_paths:
        return False
    if trouble := _try(isolation, runtime, image_launch.self_check(runtime), in_an_image=True):
        _log.warning("no job with --image is taken: %s", trouble)
    return not trouble


def _try(
    isolation: Isolation, installed: Path, command: Sequence[str], *, in_an_image: bool = False
) -> str | None:
    """Runs a command as a guest, and returns what went wrong."""
    with tempfile.TemporaryDirectory(prefix="harvester-trial-", dir=workspace.ROOT) as name:
        (folder := Path(name, "work")).mkdir()
        workspace.open_takeover_pipe(takeover_pipe := Path(name, "bell"))
        mounts = [in_place(path) for path in (*OWN.folders, installed)]
        sandbox = SandboxSpec(
            mounts,
            Mount(folder, folder, writable=True, is_its_own=True),
            isolation.has_own_network,
        )
        if in_an_image:
            (image := Path(name, "image")).mkdir()
            sandbox = SandboxSpec([], sandbox.folder, image=ImageRoot(image, mounts))
        setup_runner = SetupRunner(
            new_tree(), takeover_pipe, lambda: ResourceLimits(_THREADS_PER_PROCESS, 0, {}), lambda: None
        )
        try:
            outcome = setup_runner.run(isolation.confine(sandbox, command, {}))
        except TreeFault as fault:
            return str(fault)
    return (
        (outcome.output.strip().splitlines() or [f"exit code {outcome.code}"])[-1] if outcome.code else None
    )
