"""Works out a job's machines, tasks, cpus, memory and GPUs from the many options that bear on them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harvester.batch_files.slurm import values
from harvester.batch_files.slurm.settings import MEMORY_OPTIONS, Settings
from harvester.errors import HarvesterError
from harvester.formatting.units import count, format_size
from harvester.model import NODES_MAX
from harvester.model.views import MachineView

MEMORY_BYTES_MIN = 64 << 20
"""The sandbox's own processes count towards a job's memory, where Slurm's do not."""
_CPUS_MAX = 1_000_000
_GPUS_MAX = 1000
_MEMORY_BYTES_MAX = 1 << 60
_PARTS_OF_A_GPU = ("shard", "mps")
_CPU_OPTIONS = (
    *("cpus-per-task", "ntasks", "ntasks-per-node", "cpus-per-gpu", "mincpus", "ntasks-per-gpu"),
    *("tres-per-task", "gpus-per-task"),
)
_GPU_OPTIONS = (
    *("gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"),
    "ntasks-per-gpu",
)


@dataclass(frozen=True, kw_only=True)
class Resources:
    nodes: int
    ntasks: int | None
    """This is None if the options leave the number of tasks open."""
    tasks_on_nodes: tuple[int, ...]
    cpus_per_task: int | None
    cpus: int
    """This, the memory and the GPUs are those of each machine."""
    memory_bytes: int
    gpus: int


def read_resources(settings: Settings) -> Resources:
    per_task = _tres_per_task(settings)
    cpus_per_task = settings.read("cpus-per-task", values.count) or per_task.get("cpu")
    gpus_per_task = _gpus(settings, "gpus-per-task") or per_task.get("gpu", 0)
    nodes, ntasks = _nodes_and_tasks(settings)
    gpus = _gpus_on_a_node(settings, nodes)
    if gpus_per_task and not ntasks:
        ntasks = nodes * max(1, gpus // gpus_per_task)
    if tasks_per_gpu := settings.read("ntasks-per-gpu", values.count):
        ntasks = ntasks or nodes * gpus * tasks_per_gpu or None
        gpus = gpus or _share(ntasks or 0, nodes * tasks_per_gpu)
    tasks_on_nodes = _spread(ntasks or nodes, nodes)
    gpus = max(gpus, gpus_per_task * tasks_on_nodes[0])
    cpus = _cpus_on_a_node(settings, tasks_on_nodes[0], cpus_per_task or 1, gpus)
    if not ntasks or ("ntasks-per-node" in settings and "overcommit" not in settings):
        # Slurm then counts as many tasks as fit.
        tasks_on_nodes = (cpus // (cpus_per_task or 1),) * nodes
    return Resources(
        nodes=nodes,
        ntasks=ntasks,
        tasks_on_nodes=tasks_on_nodes,
        cpus_per_task=cpus_per_task,
        cpus=cpus,
        memory_bytes=_memory_bytes(settings, cpus, gpus),
        gpus=gpus,
    )


def check_fits(settings: Settings, resources: Resources, machines: Sequence[MachineView]) -> None:
    """Refuses a job that is too large for every machine. A pool that has none yet refuses nothing."""
    if not machines:
        return
    demands = (
        (resources.gpus, max(each.gpus for each in machines), _GPU_OPTIONS, lambda n: count(n, "GPU")),
        (resources.cpus, max(each.cpus for each in machines), _CPU_OPTIONS, lambda n: count(n, "cpu")),
        (resources.memory_bytes, max(each.memory_bytes for each in machines), MEMORY_OPTIONS, _memory),
    )
    for wanted, most, options, describe in demands:
        given = [name for name in options if name in settings]
        if wanted > most and given:
            raise settings.refusal(
                next((name for name in given if settings.text(name) != "1"), given[0]),
                f"no machine has {describe(wanted)} (the most is {describe(most)}); ask for less, "
                "or submit with -d to leave the job queued until a larger machine joins",
            )


def _memory(size: int) -> str:
    return f"{format_size(size)} of memory"


def _nodes_and_tasks(settings: Settings) -> tuple[int, int | None]:
    nodes = settings.read("nodes", values.least_nodes) or 1
    ntasks = settings.read("ntasks", values.count)
    if per_node := settings.read("ntasks-per-node", values.count):
        ntasks = ntasks or nodes * per_node
        nodes = max(nodes, _share(ntasks, per_node))
    if ntasks and ntasks < nodes:
        settings.note(
            "nodes", f"is lowered to {ntasks}, as in Slurm, since the job has no more tasks than that"
        )
        nodes = ntasks
    if nodes > NODES_MAX:
        name = "nodes" if "nodes" in settings else "ntasks"
        raise settings.refusal(name, f"a job runs on up to {NODES_MAX} machines; ask for fewer")
    return nodes, ntasks


def _share(total: int, parts: int) -> int:
    return -(-total // parts)


def _spread(ntasks: int, nodes: int) -> tuple[int, ...]:
    """Shares the tasks out evenly. The first machines take those that are left over."""
    return tuple(_share(ntasks - node, nodes) for node in range(nodes))


def _cpus_on_a_node(settings: Settings, tasks: int, cpus_per_task: int, gpus: int) -> int:
    tasks = max(tasks, settings.read("ntasks-per-node", values.count) or 0)
    return min(
        _CPUS_MAX,
        max(
            cpus_per_task * (1 if "overcommit" in settings else tasks),
            gpus * (settings.read("cpus-per-gpu", values.count) or 0),
            settings.read("mincpus", values.count) or 0,
        ),
    )


def _memory_bytes(settings: Settings, cpus: int, gpus: int) -> int:
    """Returns 0, which sets no limit of the job's own, for `--mem=0` and if no option gives a size."""
    multipliers = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}
    size = (
        sum((settings.read(name, values.mebibytes) or 0) * times for name, times in multipliers.items()) << 20
    )
    return min(max(size, MEMORY_BYTES_MIN), _MEMORY_BYTES_MAX) if size else 0


def _gpus_on_a_node(settings: Settings, nodes: int) -> int:
    return max(
        _gpus(settings, "gres"),
        _gpus(settings, "gpus-per-node"),
        _gpus(settings, "gpus-per-socket") * (settings.read("sockets-per-node", values.count) or 1),
        _share(_gpus(settings, "gpus"), nodes),
    )


def _gpus(settings: Settings, name: str) -> int:
    """Counts the GPUs in a list such as `gpu:a100:2,tmp:10G` for `--gres`, or `a100:2` for another option."""
    text = settings.text(name)
    if text.lower() in ("", "none"):
        return 0
    total = 0
    remarks: set[str] = set()
    for item in text.split(","):
        kind, *details = (
            re.sub("^gres[:/]", "", item).split(":") if name == "gres" else ("gpu", *item.split(":"))
        )
        amount = details.pop() if details and re.fullmatch("[0-9]{1,9}", details[-1]) else "1"
        if kind in _PARTS_OF_A_GPU:
            total += 1
            remarks.add("a whole GPU is set aside, since the pool does not split them")
        elif kind != "gpu":
            remarks.add("of a cluster's generic resources, the pool has only GPUs")
        elif len(details) > 1 or not all(re.fullmatch(r"[0-9]*[a-zA-Z_][\w.+-]*", each) for each in details):
            example = "gpu:2 or gpu:a100:2" if name == "gres" else "2 or a100:2"
            raise settings.refusal(name, f"this is not a number of GPUs; write it like {example}")
        else:
            total += int(amount)
            if details:
                remarks.add("the job gets GPUs of any type")
    if total > _GPUS_MAX:
        raise settings.refusal(name, f"a job has up to {_GPUS_MAX} GPUs; ask for fewer")
    if remarks:
        settings.note(name, f"is {'partly ' if total else ''}passed over: {'; '.join(sorted(remarks))}")
    return total


def _tres_per_task(settings: Settings) -> dict[str, int]:
    def parse(text: str) -> dict[str, int]:
        amounts = {}
        for item in text.split(","):
            if not (found := re.fullmatch("(?:gres[:/])?(cpu|gpu)[=:]([0-9]+)", item)):
                raise HarvesterError(
                    "only cpus and GPUs of any type are counted; write it like cpu=4,gres/gpu=1"
                )
            amounts[found[1]] = values.count(found[2])
        return amounts

    return settings.read("tres-per-task", parse) or {}
