"""A small file system that outlives the daemons that use it, and that a test can fill."""

import contextlib
import errno
import os
from pathlib import Path

from harness.waiting import until


class SmallDisk:
    def __init__(self, lab, folder, size="128m"):
        folder.mkdir(parents=True, exist_ok=True)
        script = f'mount -t tmpfs -o size={size},mode=700 none "$0" && echo mounted && exec cat'
        keeper = lab.start(
            "disk", "unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, folder
        )
        until(lambda: keeper.out)
        self.path = Path(f"/proc/{keeper.process.pid}/root{folder}")
        self.enter = (
            "nsenter",
            "--target",
            keeper.process.pid,
            "--user",
            "--mount",
            "--preserve-credentials",
        )

    @contextlib.contextmanager
    def full(self):
        """Yields a function that takes whatever has been freed since."""

        def fill():
            try:
                while True:
                    os.write(ballast.fileno(), bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC

        with open(self.path / "ballast", "wb") as ballast:
            fill()
            yield fill
        (self.path / "ballast").unlink()
