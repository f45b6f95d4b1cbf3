"""Runs the site's commands that count free resources, such as licences."""

import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping

from harvester.formatting.text import clip
from harvester_coordinator.core.events import ResourceCounted
from harvester_coordinator.scheduling.config import Resource

_EVERY_S = 5.0
_PATIENCE_S = 20.0


class ResourceProber:
    def __init__(self, resources: Mapping[str, Resource], post: Callable[[ResourceCounted], None]) -> None:
        self._stopped = threading.Event()
        for name, resource in resources.items():
            if resource.command:
                threading.Thread(target=self._keep_counting, args=(name, resource, post), daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def _keep_counting(self, name: str, resource: Resource, post: Callable[[ResourceCounted], None]) -> None:
        while not self._stopped.is_set():
            post(ResourceCounted(name, _count(resource.command)))
            self._stopped.wait(_EVERY_S)


def _count(command: tuple[str, ...]) -> int | str:
    """Returns the number that the command prints, or a description of what went wrong."""
    try:
        # A pipe could be held open by a child that the command leaves behind.
        with tempfile.TemporaryFile() as output:
            code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, timeout=_PATIENCE_S)
            output.seek(0)
            said = output.read(200).decode(errors="replace").strip()
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return clip(str(error), 200)
    if code:
        return f"it exited with {code}"
    return int(said) if said.isascii() and said.isdecimal() else f"it printed {clip(said, 40)!r}"
