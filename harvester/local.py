"""How programs on a desktop talk to its agent: a line of JSON each way over a Unix socket."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.member import MemberFolder
from harvester.model import Seconds
from harvester.views import StatusView

TIMEOUT_S = 10.0


class Pause(Struct, frozen=True, tag=True):
    duration_s: Seconds | None


class Resume(Struct, frozen=True, tag=True):
    pass


class GetStatus(Struct, frozen=True, tag=True):
    pass


LocalRequest = Pause | Resume | GetStatus


@contextmanager
def socket_path(agent_folder: Path) -> Iterator[str]:
    """A socket's path may have about 100 bytes, so this one goes through a descriptor for the folder."""
    descriptor = os.open(agent_folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def ask_agent(folder: MemberFolder, request: LocalRequest) -> StatusView:
    """The agent's status, once it has acted on the request."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT_S)
        try:
            with socket_path(folder.path / "agent") as path:
                connection.connect(path)
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as answers:
                return msgspec.json.decode(answers.readline(), type=StatusView)
        except (FileNotFoundError, ConnectionRefusedError):
            raise HarvesterError(f"no agent is running from {folder.path}; start `harvester agent`") from None
        except (TimeoutError, ConnectionError, ValueError):
            raise HarvesterError("the agent did not answer; see its log") from None
