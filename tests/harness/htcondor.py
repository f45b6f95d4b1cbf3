"""A real HTCondor of two slots, in Debian 13's chroot and in a network of its own. It takes root."""

import contextlib
import signal
import subprocess
import tempfile
import textwrap
from pathlib import Path

from harness.systems import SYSTEMS
from harness.waiting import DEADLINE_S, until

CHROOT = SYSTEMS / "htcondor"
_TIMERS = (
    *("POLLING_INTERVAL", "UPDATE_INTERVAL", "SCHEDD_INTERVAL", "SCHEDD_MIN_INTERVAL"),
    *("NEGOTIATOR_INTERVAL", "NEGOTIATOR_CYCLE_DELAY", "NEGOTIATOR_MIN_INTERVAL"),
)
_CONFIG = """
use ROLE : Personal
use FEATURE : StaticSlots
NUM_CPUS = 2
NETWORK_INTERFACE = 127.0.0.1
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:9618
USE_SHARED_PORT = false
NO_DNS = true
DEFAULT_DOMAIN_NAME = localhost
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
ENABLE_KERNEL_TUNING = false
BASE_CGROUP =
RUNBENCHMARKS = false
LOCAL_DIR = /tmp/condor
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *
"""
_AS_A_USER = (
    *("chroot", "--userspec=nobody:nogroup", CHROOT),
    *("env", "-i", "CONDOR_CONFIG=/tmp/condor/config", "HOME=/tmp", "PATH=/usr/bin:/usr/sbin"),
)


class HTCondor:
    """HTCondor's commands, with no daemon running yet. Its timers are at their least, which is one second."""

    def __init__(self, lab, config="", own_pids=True):
        """Without `own_pids`, the processes have the caller's ids, and only `running` ends them."""
        assert (CHROOT / "installed").exists(), "scripts/test --full makes it"
        self._lab = lab
        self.tmp = Path(tempfile.mkdtemp(prefix="htcondor-", dir=lab.root))
        """HTCondor sees this folder as /tmp."""
        self.project = self.tmp / "project"
        """Commands run here, which is /tmp/project to them."""
        for name in ("project", "condor/log", "condor/spool", "condor/execute"):
            (self.tmp / name).mkdir(parents=True)
        timers = "".join(f"{timer} = 1\n" for timer in _TIMERS)
        (self.tmp / "condor/config").write_text(timers + _CONFIG + config)
        self.write({})
        script = f"""
            ip link set lo up
            mount --bind {self.tmp} {CHROOT}/tmp; mount --rbind /dev {CHROOT}/dev
            mount -t proc none {CHROOT}/proc
            echo up; exec cat
        """
        pids = ("--pid", "--fork", "--kill-child") if own_pids else ()
        holder = lab.start("htcondor", "unshare", "--net", "--mount", *pids, "sh", "-ec", script)
        until(lambda: holder.out or holder.process.poll() is not None, "HTCondor's namespaces")
        assert holder.out, holder.err
        spaces = f"/proc/{holder.process.pid}/ns"
        self._enter = ("nsenter", f"--net={spaces}/net", f"--mount={spaces}/mnt")
        self._enter += (f"--pid={spaces}/pid_for_children",) if own_pids else ()

    def write(self, files):
        """Adds files to the project, and gives HTCondor's user all that is there."""
        for name, content in files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            (self.project / name).write_bytes(data)
        subprocess.run(["chown", "-R", "65534:65534", self.tmp], capture_output=True)

    def command(self, script):
        return [*self._enter, *_AS_A_USER, "sh", "-c", f"cd /tmp/project && {script}"]

    def run(self, script):
        return subprocess.run(self.command(script), capture_output=True, text=True, timeout=3 * DEADLINE_S)

    def do(self, script):
        """Returns what a script prints. It must succeed."""
        done = self.run(script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextlib.contextmanager
    def running(self):
        master = self._lab.start("condor_master", *self.command("exec condor_master -f"))
        try:
            until(lambda: self.run("condor_status -af Name").stdout.count("slot") == 2, "HTCondor's slots")
            until(lambda: "Schedd" in self.run("condor_q").stdout, "HTCondor's queue")
            yield self
        finally:
            master.stop(signal.SIGQUIT)  # This is its fast shutdown.
