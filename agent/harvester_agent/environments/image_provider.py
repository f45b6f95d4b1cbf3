"""Provides a container image as a job's root. Its layers come from the pool, and unpack in a sandbox."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from harvester.model import EndReason, Environment, Image, attachment_of_layer
from harvester.sandbox import layers
from harvester.sandbox.layers import links
from harvester_agent.environments.base import EnvironmentProvider, ProvidedEnvironment, SetupContext
from harvester_agent.environments.pythons import OWN
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import (
    OWN_FOLDERS,
    SYSTEM_PATH,
    Mount,
    SandboxSpec,
    in_place,
    inherited_variables,
)
from harvester_agent.metrics import disk_space
from harvester_checkpoint.store import disk

_ROOT = "root"
_LIBRARIES = OWN_FOLDERS / "libraries"
_LAYERS = OWN_FOLDERS / "layers"
_UNPACK = (
    f"import sys; sys.path.append('{_LIBRARIES}'); from layers.unpacking import main; main(*sys.argv[1:])"
)
_SET_FOR_EACH_JOB = ("HOME", "HOSTNAME", "PWD", "TMPDIR")
_PYTHON_VERSION = "of the image"
"""An image has the same Python on every machine, so nothing needs to know its version."""


class ImageProvider(EnvironmentProvider):
    def __init__(self, context: SetupContext) -> None:
        self._context = context

    def accepts(self, wanted: Environment | None) -> bool:
        return wanted is not None and wanted.image is not None

    @contextlib.contextmanager
    def provide(self, wanted: Environment | None) -> Iterator[ProvidedEnvironment]:
        assert wanted is not None and wanted.image is not None
        context = self._context
        image = wanted.image
        if not context.isolation.has_own_paths:
            raise AttemptAborted(EndReason.FAULT, "running an image takes bubblewrap")
        # The attachments are part of the name, so that knowing a private image's digests is not enough.
        attached = [context.attachments.get(attachment_of_layer(layer)) for layer in image.layers]
        if None in attached:
            raise AttemptAborted(EndReason.ENVIRONMENT, "a layer of its image did not travel with it")
        identity = ("image", image.layers, attached)
        with context.cache.pin(identity, partial(self._unpack, image), context.setup_runner.check) as folder:
            root = folder / _ROOT
            variables = {"PATH": SYSTEM_PATH} | {
                name: value for name, value in image.variables.items() if name not in _SET_FOR_EACH_JOB
            }
            python = "python3" if has_program(root, variables["PATH"], "python3") else "python"
            yield ProvidedEnvironment(python, _PYTHON_VERSION, variables=variables, image_root=root)

    def _unpack(self, image: Image, folder: Path) -> None:
        context = self._context
        folder.mkdir(mode=0o700)  # The image may be private.
        (root := folder / _ROOT).mkdir()
        (fetched := context.scratch / "layers").mkdir()
        for layer in dict.fromkeys(image.layers):
            context.fetch_attachment(attachment_of_layer(layer), fetched / layer)
        mounts = [
            *map(in_place, OWN.folders),
            *map(_library, (layers.__name__, "zstandard")),
            Mount(fetched, _LAYERS),
        ]
        target = Mount(root, OWN_FOLDERS / _ROOT, writable=True, is_its_own=True)
        reserve_bytes = disk_space.reserve_of(shutil.disk_usage(folder).total, context.cache.reserve_bytes)
        limits = context.cache.guest_bytes_max, reserve_bytes
        command = [str(OWN.executable), "-I", "-S", "-X", "utf8", "-c", _UNPACK, str(target.target)]
        command += map(str, (*limits, *(_LAYERS / layer for layer in image.layers)))
        result = context.setup_runner.run(
            context.isolation.confine(SandboxSpec(mounts, target), command, inherited_variables(1))
        )
        disk.remove(fetched)
        if result.code:
            reason = (result.output.strip().splitlines() or [f"exit code {result.code}"])[-1]
            by = EndReason.ENVIRONMENT if result.code == layers.IMAGE_IS_AT_FAULT else EndReason.FAULT
            raise AttemptAborted(by, f"its image cannot be unpacked: {reason}")


def has_program(root: Path, search_path: str, name: str) -> bool:
    for folder in search_path.split(":"):
        with contextlib.suppress(OSError):
            if os.path.isfile(links.resolve(str(root), f"{folder}/{name}")):
                return True
    return False


def _library(package: str) -> Mount:
    """Shows a package to the program that unpacks, without importing it into the agent."""
    found = find_spec(package)
    assert found is not None and found.origin is not None
    folder = Path(found.origin).parent
    return Mount(folder, _LIBRARIES / folder.name)
