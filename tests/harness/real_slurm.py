"""Debian's Slurm, as a cluster of one machine in namespaces of its own, to compare Harvester with.

Its packages are only unpacked. They lie over /usr inside those namespaces, so a job finds this machine's own
programs beside Slurm's, and nothing outside finds Slurm at all.
"""

import os
import subprocess
from contextlib import contextmanager

from harness.systems import SYSTEMS
from harness.waiting import DEADLINE_S, until

UNPACKED = SYSTEMS / "slurm"
NODE = "node1"
CPUS = 8
MEMORY_MB = 16000
_LMOD_OVERLAYS = "; ".join(
    f"mount -t overlay -o lowerdir={SYSTEMS}/lmod{folder}:{folder} none {folder}"
    for folder in ("/usr", "/etc")
)
WITH_LMOD = ("unshare", "--mount", "sh", "-ec", f'{_LMOD_OVERLAYS}; exec "$@"', "sh")
"""This starts a command on what looks like this machine with Debian's Lmod installed."""

_CONFIGURATION = f"""\
ClusterName=harvester
SlurmctldHost={NODE}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
DefMemPerCPU=100
GresTypes=gpu
Licenses=matlab:4
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile={{folder}}/slurmctld.log
SlurmdLogFile={{folder}}/slurmd.log
NodeName={NODE} NodeAddr=127.0.0.1 CPUs={CPUS} RealMemory={MEMORY_MB} Gres=gpu:a100:2
PartitionName=default_queue Nodes=ALL Default=YES State=UP
PartitionName=short Nodes=ALL State=UP
"""
# When the test closes its input, or dies, `cat` ends, and the kernel kills all else in the namespace.
_START = f"""
    ip link set lo up
    # Without an address besides 127.0.0.1, the C library resolves no IPv4 name for Slurm.
    ip address add 127.0.0.2/8 dev lo
    hostname {NODE}
    mount -t overlay -o lowerdir={UNPACKED}/usr:/usr none /usr
    mount -t tmpfs none /run
    mkdir -p /run/slurm/state /run/slurm/spool
    printf '127.0.0.1 localhost {NODE}\\n' >/run/hosts
    mount --bind /run/hosts /etc/hosts
    slurmctld -D >/dev/null 2>&1 &
    slurmd -D >/dev/null 2>&1 &
    echo started
    exec cat
"""


class RealSlurm:
    def __init__(self, folder, holder):
        self._configuration = folder / "slurm.conf"
        self._namespaces = f"/proc/{holder.pid}/ns"

    def run(self, *command, cwd="/", env=None, **options):
        """Runs a command, such as `sbatch --wait job.sh`, on the cluster's machine. `env` replaces ours."""
        kinds = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}
        enter = ("nsenter", *(f"--{kind}={self._namespaces}/{name}" for kind, name in kinds.items()))
        return subprocess.run(
            [*enter, f"--wdns={cwd}", *map(str, command)],
            env={**(os.environ if env is None else env), "SLURM_CONF": str(self._configuration)},
            capture_output=True,
            text=True,
            timeout=DEADLINE_S,
            **options,
        )

    def submit(self, *arguments, **options):
        """Returns the number of the job that sbatch has submitted."""
        submitted = self.run("sbatch", "--parsable", *arguments, **options)
        assert submitted.returncode == 0, submitted.stderr
        return int(submitted.stdout)

    def wait(self, number):
        """Returns the job's exit code, or the highest of an array's. It is quicker than `sbatch --wait`."""
        until(lambda: not self.run("squeue", "--noheader", "--jobs", number).stdout, f"job {number} to end")
        words = self.run("scontrol", "show", "job", number).stdout.split()
        ends = [word.partition("=")[2].split(":") for word in words if word.startswith("ExitCode=")]
        return max(128 + int(signal) if int(signal) else int(code) for code, signal in ends)


@contextmanager
def real_slurm(folder):
    """Yields a `RealSlurm`, whose settings and logs are in this folder. It takes root."""
    assert (UNPACKED / "unpacked").exists(), "scripts/test --full unpacks it"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
    (folder / "gres.conf").write_text(
        "Name=gpu Type=a100 File=/dev/zero\nName=gpu Type=a100 File=/dev/full\n"
    )
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    namespaces = ("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
    variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SLURM_CONF": str(folder / "slurm.conf")}
    with subprocess.Popen(
        [*namespaces, "sh", "-ec", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables
    ) as holder:
        assert holder.stdout.readline() == b"started\n", "Slurm's namespaces could not be made"
        slurm = RealSlurm(folder, holder)
        until(
            lambda: "idle" in slurm.run("sinfo").stdout, f"Slurm's node to be idle; see the logs in {folder}"
        )
        yield slurm
