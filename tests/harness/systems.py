"""Where `scripts/test --full` keeps the other systems, and Harvester as it is installed on them."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness.lab import BIN

CHECKOUT = Path(__file__).parents[2]
SYSTEMS = (CHECKOUT / ".venv-systems").resolve()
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


def harvester_in_debian(lab):
    """A `harvester` that runs on Debian 13's own Python and bubblewrap, in a root that it cannot change."""
    assert DEBIAN.exists(), "scripts/test --full makes it"
    root = Path(tempfile.mkdtemp(prefix="debian-", dir=lab.root))
    sources = ":".join(f"/opt/harvester/{each}" for each in ("", "agent", "checkpoint", "coordinator"))
    (entry_points,) = BIN.parent.glob("lib/*/site-packages/idle_harvester-*.dist-info")
    script = f"""
        mount -t tmpfs none {root}; cd {root}; mkdir upper work merged
        mount -t overlay -o lowerdir={DEBIAN},upperdir=upper,workdir=work none merged; cd merged
        for folder in /dev /proc /sys /var/tmp {lab.root}; do
            mkdir -p .$folder; mount --rbind $folder .$folder
        done
        mkdir -p opt/harvester opt/libraries opt/entry-points old
        mount --bind {CHECKOUT} opt/harvester; mount --bind {SYSTEMS}/debian-packages opt/libraries
        cp -r {entry_points} opt/entry-points
        pivot_root . old; umount --lazy /old; export PATH=/usr/bin:/usr/sbin
        export PYTHONPATH=/opt/libraries:/opt/entry-points:{sources}
        exec python3 -m harvester "$@"
    """
    return ("unshare", "--mount", "sh", "-ec", script, "sh")
