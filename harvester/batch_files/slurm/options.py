"""Every option of sbatch, from Slurm 22.05 on, and what becomes of it."""

from enum import Enum
from typing import NamedTuple


class Takes(Enum):
    NOTHING = "nothing"
    VALUE = "value"
    OPTIONAL_VALUE = "optional value"
    """The value must be attached, as in `--nice=5`."""


class Treatment(Enum):
    HONOURED = "honoured"
    PASSED_OVER = "passed over"
    REFUSED = "refused"


class Option(NamedTuple):
    name: str
    letter: str = ""
    takes: Takes = Takes.VALUE
    variable: str = ""
    """This variable of the submitter's sets the option too."""
    treatment: Treatment = Treatment.HONOURED
    reason: str = ""
    """This says why the option is passed over, or what to do in place of one that is refused."""
    aliases: tuple[str, ...] = ()


def _passed_over(reason: str, *options: Option) -> list[Option]:
    return [option._replace(treatment=Treatment.PASSED_OVER, reason=reason) for option in options]


def _refused(cure: str, *options: Option) -> list[Option]:
    return [option._replace(treatment=Treatment.REFUSED, reason=cure) for option in options]


_SWITCH = Takes.NOTHING
_OPTIONAL = Takes.OPTIONAL_VALUE

SBATCH_OPTIONS = (
    # These steer the command itself.
    Option("help", "h", _SWITCH),
    Option("usage", takes=_SWITCH),
    Option("version", "V", _SWITCH),
    Option("verbose", "v", _SWITCH, "SBATCH_DEBUG"),
    Option("quiet", "Q", _SWITCH),
    Option("parsable", takes=_SWITCH),
    Option("test-only", takes=_SWITCH),
    Option("wait", "W", _SWITCH, "SBATCH_WAIT"),
    Option("wrap"),
    Option("ignore-pbs", takes=_SWITCH, variable="SBATCH_IGNORE_PBS"),
    # These say what runs, and where its streams go.
    Option("job-name", "J", variable="SBATCH_JOB_NAME"),
    Option("comment"),
    Option("array", "a", variable="SBATCH_ARRAY_INX"),
    Option("chdir", "D"),
    Option("input", "i", variable="SBATCH_INPUT"),
    Option("output", "o", variable="SBATCH_OUTPUT"),
    Option("error", "e", variable="SBATCH_ERROR"),
    Option("open-mode", variable="SBATCH_OPEN_MODE"),
    Option("export", variable="SBATCH_EXPORT"),
    Option("export-file"),
    # These say what the job needs.
    Option("nodes", "N"),
    Option("ntasks", "n"),
    Option("ntasks-per-node", aliases=("tasks-per-node",)),
    Option("ntasks-per-gpu"),
    Option("cpus-per-task", "c"),
    Option("cpus-per-gpu", variable="SBATCH_CPUS_PER_GPU"),
    Option("mincpus"),
    Option("overcommit", "O", _SWITCH, "SBATCH_OVERCOMMIT"),
    Option("mem", variable="SBATCH_MEM_PER_NODE"),
    Option("mem-per-cpu", variable="SBATCH_MEM_PER_CPU"),
    Option("mem-per-gpu", variable="SBATCH_MEM_PER_GPU"),
    Option("gres", variable="SBATCH_GRES"),
    Option("gpus", "G", variable="SBATCH_GPUS"),
    Option("gpus-per-node", variable="SBATCH_GPUS_PER_NODE"),
    Option("gpus-per-socket"),
    Option("gpus-per-task", variable="SBATCH_GPUS_PER_TASK"),
    Option("tres-per-task", variable="SBATCH_TRES_PER_TASK"),
    Option("licenses", "L"),
    Option("time", "t", variable="SBATCH_TIMELIMIT"),
    Option("signal", variable="SBATCH_SIGNAL"),
    # These say when and where it starts, and who hears of its end.
    Option("partition", "p", variable="SBATCH_PARTITION"),
    Option("nodelist", "w"),
    Option("exclude", "x"),
    Option("constraint", "C", variable="SBATCH_CONSTRAINT"),
    Option("dependency", "d"),
    Option("begin", "b"),
    Option("hold", "H", _SWITCH),
    Option("nice", takes=_OPTIONAL),
    Option("priority"),
    Option("requeue", takes=_OPTIONAL, variable="SBATCH_REQUEUE"),
    Option("mail-type"),
    Option("mail-user"),
    *_passed_over(
        "the pool shares itself among users, and has no accounts or classes of service",
        Option("account", "A", variable="SBATCH_ACCOUNT"),
        Option("qos", "q", variable="SBATCH_QOS"),
        Option("wckey", variable="SBATCH_WCKEY"),
        Option("mcs-label"),
        Option("extra"),
    ),
    *_passed_over(
        "the job goes to the pool that you have joined",
        Option("clusters", "M", variable="SBATCH_CLUSTERS", aliases=("cluster",)),
        Option("cluster-constraint"),
        Option("external", takes=_SWITCH),
    ),
    *_passed_over(
        "a reservation in the pool serves its holder's jobs without being named",
        Option("reservation", variable="SBATCH_RESERVATION"),
    ),
    *_passed_over(
        "the job gets the cpus that it asks for, and other jobs may use the rest of the machine",
        Option("exclusive", takes=_OPTIONAL, variable="SBATCH_EXCLUSIVE"),
        Option("oversubscribe", "s", _SWITCH),
        Option("core-spec", "S", variable="SBATCH_CORE_SPEC"),
        Option("thread-spec", variable="SBATCH_THREAD_SPEC"),
    ),
    *_passed_over(
        "the machine chooses the job's cores and devices",
        Option("ntasks-per-core"),
        Option("ntasks-per-socket"),
        Option("sockets-per-node"),
        Option("cores-per-socket"),
        Option("threads-per-core", variable="SBATCH_THREADS_PER_CORE"),
        Option("extra-node-info", "B"),
        Option("hint", variable="SBATCH_HINT"),
        Option("distribution", "m", variable="SBATCH_DISTRIBUTION"),
        Option("mem-bind", variable="SBATCH_MEM_BIND"),
        Option("gpu-bind", variable="SBATCH_GPU_BIND"),
        Option("tres-bind", variable="SBATCH_TRES_BIND"),
        Option("gres-flags", variable="SBATCH_GRES_FLAGS"),
    ),
    *_passed_over(
        "the pool chooses the job's machines",
        Option("batch", variable="SBATCH_BATCH"),
        Option("prefer"),
        Option("nodefile", "F"),
        Option("contiguous", takes=_SWITCH),
        Option("spread-job", takes=_SWITCH, variable="SBATCH_SPREAD_JOB"),
        Option("use-min-nodes", takes=_SWITCH, variable="SBATCH_USE_MIN_NODES"),
        Option("switches", variable="SBATCH_REQ_SWITCH"),
        Option("network", variable="SBATCH_NETWORK"),
        Option("segment"),
        Option("spread-segments", takes=_SWITCH),
        Option("consolidate-segments", takes=_SWITCH),
        Option("resv-ports", takes=_OPTIONAL),
        Option("resources"),
        Option("wait-all-nodes", variable="SBATCH_WAIT_ALL_NODES"),
        Option("stepmgr", takes=_SWITCH),
    ),
    *_passed_over(
        "a job does not change the settings of someone's desktop",
        Option("cpu-freq"),
        Option("gpu-freq", variable="SBATCH_GPU_FREQ"),
        Option("power", variable="SBATCH_POWER"),
        Option("reboot", takes=_SWITCH),
        Option("delay-boot", variable="SBATCH_DELAY_BOOT"),
    ),
    *_passed_over(
        "`harvester show` gives the time, cpu and memory that a job has used",
        Option("acctg-freq", variable="SBATCH_ACCTG_FREQ"),
        Option("profile", variable="SBATCH_PROFILE"),
    ),
    *_passed_over(
        "the job waits for as long as it must, and then has all of its --time",
        Option("deadline"),
        Option("time-min"),
    ),
    *_passed_over(
        "a job that loses its machine goes on elsewhere, and the files of only one run come back",
        Option("no-requeue", takes=_SWITCH, variable="SBATCH_NO_REQUEUE"),
        Option("no-kill", "k", _OPTIONAL, "SBATCH_NO_KILL"),
    ),
    *_passed_over(
        "a job whose dependency can never be met is held",
        Option("kill-on-invalid-dep"),
    ),
    *_passed_over(
        "a job that uses more than its memory is ended as a whole",
        Option("oom-kill-step", takes=_OPTIONAL),
    ),
    *_passed_over("the job's temporary folder has the room that its machine lends", Option("tmp")),
    *_passed_over(
        "the job gets your login's locale, umask and stack limit, and runs no start-up files",
        Option("get-user-env", takes=_OPTIONAL, variable="SBATCH_GET_USER_ENV"),
        Option("propagate", takes=_OPTIONAL),
    ),
    *_refused(
        "the pool has no burst buffers; keep the files in the job's folder, which travels with it",
        Option("bb"),
        Option("bbf"),
    ),
    *_refused(
        "an OCI bundle cannot be run; use `remote-run --image IMAGE bash SCRIPT`",
        Option("container", variable="SBATCH_CONTAINER"),
        Option("container-id", variable="SBATCH_CONTAINER_ID"),
        Option("container-type"),
    ),
    *_refused(
        "a job belongs to the user who submits it; leave this out",
        Option("uid"),
        Option("gid"),
    ),
)
