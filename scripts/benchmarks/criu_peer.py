"""CRIU's side: it dumps a process tree to a local folder and restores it. That takes root.

CRIU comes from the Debian 13 root that `need_criu` installs. It runs through that root's own loader rather
than in a chroot, so the measured command sees the same files as it does under Harvester.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

_ROOT = Path(__file__).parents[2] / ".venv-systems/criu"
_LIBRARIES = _ROOT / "usr/lib/x86_64-linux-gnu"
_CRIU = (_LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", _LIBRARIES, _ROOT / "usr/sbin/criu")
_START_DEADLINE_S = 120


def dump_and_restore_s(command: Sequence[str | Path]) -> tuple[float, float]:
    """Returns the seconds to dump a command after its first line of output, and the seconds to restore it.

    The command must keep running after that line. It is killed once it has been restored.
    """
    assert (_ROOT / "installed").exists(), "need_criu in scripts/systems.sh makes it"
    # A restore needs the old pids to be free, and nothing outlives the first process of a pid namespace.
    unshare = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net")
    with tempfile.TemporaryDirectory(prefix="criu-") as folder:
        answer = subprocess.check_output([*unshare, sys.executable, "-P", __file__, folder, *command])
    dump_s, restore_s = json.loads(answer)
    return dump_s, restore_s


def _criu_s(action: str, folder: Path, *options: str) -> float:
    command = [*_CRIU, action, "--no-default-config", "--images-dir", folder, "--log-file", "log", *options]
    began = time.perf_counter()
    ended = subprocess.run(command, stdout=sys.stderr)
    took_s = time.perf_counter() - began
    assert ended.returncode == 0, f"criu {action} failed:\n{(folder / 'log').read_text()}"
    return took_s


def _measure(folder: Path, command: Sequence[str]) -> tuple[float, float]:
    """Takes the measurement, as the first process of the new namespaces."""
    # CRIU probes the kernel once and keeps the answers in /run. That must not count toward the dump.
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run([*_CRIU, "check", "--no-default-config"], capture_output=True)

    output = folder / "output"
    with output.open("wb") as file:
        job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.DEVNULL, start_new_session=True
        )
    deadline = time.monotonic() + _START_DEADLINE_S
    while b"\n" not in output.read_bytes():
        assert job.poll() is None, f"the command ended with {job.returncode} before it printed a line"
        assert time.monotonic() < deadline, "gave up waiting for the command's first line"
        time.sleep(0.01)

    dump_s = _criu_s("dump", folder, "--tree", str(job.pid))
    # The dump killed the tree, but its pids are free only once every process has been reaped.
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    restore_s = _criu_s("restore", folder, "--restore-detached")
    assert os.waitpid(job.pid, os.WNOHANG) == (0, 0), "the command ended as soon as it was restored"
    return dump_s, restore_s


if __name__ == "__main__":
    print(json.dumps(_measure(Path(sys.argv[1]), sys.argv[2:])))
