"""Where `scripts/test --full` keeps the other systems, and Harvester as it is installed on them."""

import subprocess
import sys
from pathlib import Path

from harness.lab import BIN

CHECKOUT = Path(__file__).parents[2]
SYSTEMS = CHECKOUT / ".venv-systems"
DEBIAN = SYSTEMS / "debian"
OFFLINE = ("--quiet", "--offline", "--no-index", "--find-links", BIN.parent / "wheels")


def in_debian(*shared):
    """The start of a command that runs in Debian 13, and sees these folders of the host's."""
    assert DEBIAN.exists(), "scripts/test --full makes it"
    binds = (word for folder in shared for word in ("--bind", folder, folder))
    return (
        "bwrap",
        "--bind",
        DEBIAN,
        "/",
        "--dev-bind",
        "/dev",
        "/dev",
        "--proc",
        "/proc",
        "--bind",
        "/tmp",
        "/tmp",
        *binds,
    )


def unpack_harvester(folder):
    """The checkout's wheel, without its dependencies."""
    flags = ("--no-deps", "--no-cache", "--python", sys.executable, "--target", folder)
    subprocess.run([BIN / "uv", "pip", "install", *OFFLINE, *flags, CHECKOUT], check=True)
    return folder
