"""The agent's end of the local socket, through which its owner pauses it and asks how it is."""

import logging
import socket
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from harvester import local
from harvester.views import StatusView
from harvester_agent.core import events
from harvester_agent.core.events import Event
from harvester_agent.pause import PauseFile, paused_for

_REQUEST_BYTES_MAX = 4096

_log = logging.getLogger(__name__)


class Reception:
    """Only this account can reach the socket, because the folder that holds it is closed to others."""

    def __init__(self, folder: Path, pause_file: PauseFile, ask: Callable[[Event], StatusView]) -> None:
        self._pause_file = pause_file
        self._ask = ask
        self._pausing = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        with local.socket_path(folder) as path:
            Path(path).unlink(missing_ok=True)
            self._socket.bind(path)
        self._socket.listen()
        threading.Thread(target=self._accept, name="reception", daemon=True).start()

    def _accept(self) -> None:
        while True:
            connection, _ = self._socket.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        connection.settimeout(local.TIMEOUT_S)
        try:
            with connection, connection.makefile("rb") as lines:
                request = msgspec.json.decode(lines.readline(_REQUEST_BYTES_MAX), type=local.LocalRequest)
                connection.sendall(msgspec.json.encode(self._answer(request)) + b"\n")
        except (OSError, ValueError, RecursionError) as error:
            _log.warning("a local request failed: %s", error)

    def _answer(self, request: local.LocalRequest) -> StatusView:
        if isinstance(request, local.GetStatus):
            return self._ask(events.Tick())
        with self._pausing:
            if isinstance(request, local.Resume):
                self._pause_file.forget()
                return self._ask(events.Resumed())
            status = self._ask(paused_for(request.duration_s))  # Freeze first: the disk may be slow, or full.
            self._pause_file.remember(request.duration_s)
            return status
