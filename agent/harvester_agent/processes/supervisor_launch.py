"""Starts a supervisor, and later gives it a guest. `supervisor/plan_reader.py` is the other end."""

import marshal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

assert sys.platform != "win32"

SUPERVISOR = (
    "import sys; sys.path.append(sys.argv[1]); from supervisor.main import main; main(int(sys.argv[2]))"
)


class WaitingSupervisor:
    """A supervisor that has no guest yet. Its interpreter can start while the guest's files are fetched."""

    def __init__(self) -> None:
        self.socket, far_end = socket.socketpair()
        agents_package = str(Path(__file__).parents[1])
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", SUPERVISOR, agents_package, str(far_end.fileno())],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )

    def send_plan(self, plan: Mapping[str, object], folder: int, descriptors: Mapping[int, int]) -> None:
        """Has the guest started in an open folder. `descriptors` maps each number that it needs to ours."""
        socket.send_fds(self.socket, [b"!"], [folder, *descriptors.values()])
        self.socket.sendall(marshal.dumps({**plan, "descriptors": list(descriptors)}))

    def dismiss(self) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.close()
