"""Namespaces that a test makes for itself, in which daemons have another account or another network."""

import contextlib
import os
import shlex
import stat
import subprocess
import sys
from pathlib import Path

from harness.lab import Lab
from harness.waiting import until

AS_AN_ORDINARY_ACCOUNT = ("unshare", "--map-user=1000", "--map-group=1000")
_ORDINARY_ID = 54321


def as_a_real_ordinary_account(lab, member):
    """Returns the start of a command that runs as an account which is not root outside any namespace either.

    The member's folder is given to it. Only in its own view are the closed folders on the way to that, and to
    Python, replaced by open ones.
    """
    assert os.getuid() == 0, "this takes root"
    run("chown", "-R", f"{_ORDINARY_ID}:{_ORDINARY_ID}", member.folder.path)
    for folder in (lab.root, member.folder.path.parent):
        folder.chmod(0o755)
    opening, covering, showing = [], {}, []
    for number, path in enumerate((lab.root, Path(sys.base_prefix), Path(__file__).parents[2]), 3):
        if closed := [each for each in path.parents if not each.stat().st_mode & stat.S_IXOTH]:
            name, top = shlex.quote(str(path)), shlex.quote(str(closed[-1]))
            opening.append(f"exec {number}< {name}")
            covering[top] = f"mount -t tmpfs -o mode=755 none {top}"
            showing.append(
                f"mkdir -p {name}; mount -c --rbind /proc/self/fd/{number} {name}; exec {number}<&-"
            )
    steps = (*opening, *covering.values(), *showing)
    account = ("setpriv", f"--reuid={_ORDINARY_ID}", f"--regid={_ORDINARY_ID}", "--clear-groups")
    return ("unshare", "--mount", "sh", "-ec", "\n".join((*steps, 'exec "$@"')), "sh", *account)


def run(*command, **options):
    return subprocess.run(map(str, command), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def in_own_network(test_file, folder):
    """Runs the file as a script, which calls `play`."""
    paths = {"PYTHONPATH": str(Path(__file__).parents[1]), "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    own_network = ("unshare", "--user", "--map-root-user", "--net")
    run(*own_network, sys.executable, "-P", test_file, folder, env=os.environ | paths)


def play(scene):
    run("ip", "link", "set", "lo", "up")
    with contextlib.closing(Lab(Path(sys.argv[1]))) as lab:
        try:
            scene(lab)
        finally:
            print(lab.transcript(), file=sys.stderr)


def far_namespace(lab, number):
    """The start of a command that runs in it. It is 10.0.N.2 on `linkN`, and reaches all else through us."""
    holder = lab.start("holder", "unshare", "--net", "sh", "-c", "echo up; exec cat")
    until(lambda: holder.out)
    inside, link = ("nsenter", "--net", "--target", holder.process.pid), f"link{number}"
    run("ip", "link", "add", "name", link, "type", "veth", "peer", "name", link, "netns", holder.process.pid)
    for side, host in (((), 1), (inside, 2)):
        run(*side, "ip", "address", "add", f"10.0.{number}.{host}/24", "dev", link)
        run(*side, "ip", "link", "set", link, "up", "gso_max_size", 1500)
    run(*inside, "ip", "link", "set", "lo", "up")
    run(*inside, "ip", "route", "add", "default", "via", f"10.0.{number}.1")
    return inside
