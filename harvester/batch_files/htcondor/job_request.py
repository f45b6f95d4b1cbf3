"""Turns the commands that hold for a whole job into a `JobRequest`."""

import math
import re
from fnmatch import fnmatchcase
from functools import partial

from harvester.batch_files.htcondor import classads, requirements
from harvester.batch_files.htcondor.commands import Settings, boolean
from harvester.batch_files.htcondor.policy import exit_code, retries_of, time_limit_of, whole_number
from harvester.batch_files.htcondor.submitter import Submitter
from harvester.batch_files.plan import Refused
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, some_of
from harvester.jobs.request import JobRequest

LOCAL_UNIVERSES = ("local", "scheduler")
_OTHER_UNIVERSES = {
    "parallel": "run it with remote-run --nodes, or on one machine with request_cpus",
    "java": "use the vanilla universe, with a script that runs java",
}
_MEMORY_STEP_MIB = 128
"""HTCondor rounds a request up to a multiple of this."""
_MEMORY = re.compile(r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*([KMGT])(?:i?B)?", re.IGNORECASE)
_MIRROR_OF_DOCKER_HUB = "/cvmfs/singularity.opensciencegrid.org/"
_OF_THE_SUBMITTER_ONLY = re.compile(r"HOME|PWD|OLDPWD|HOSTNAME|TMPDIR|HARVESTER_.*")
_ADDRESS = re.compile(r"[\w.+'-]{1,64}@[\w.-]{1,255}", re.ASCII)
_LIMIT = re.compile(r"([\w.-]{1,64})(?::([0-9]{1,6}))?")


def request_of(settings: Settings) -> JobRequest:
    """Returns all of the request but its name, its priority and its numbers."""
    submitter = settings.reading.submitter
    image = settings.get("container_image", partial(_image, submitter), None)
    image = image or settings.get("docker_image", _docker_image, None)
    _check_universe(settings, image)
    cpus = settings.get("request_cpus", partial(_amount, 1_000_000), 1) or 1
    memory_bytes = settings.get("request_memory", partial(_memory_bytes, cpus), 0)
    retries = retries_of(settings)
    return JobRequest(
        cpus=cpus,
        gpus=settings.get("request_gpus", partial(_amount, 1000), 0),
        memory_bytes=memory_bytes,
        may_exceed_memory=memory_bytes > 0,
        time_s=time_limit_of(settings),
        require=_requirement(settings),
        image=image,
        variables=settings.get("getenv", partial(_copied_variables, submitter), ()),
        retries=retries.most,
        success_code=retries.success_code,
        final_codes=retries.final_codes,
        restart_code=settings.get("checkpoint_exit_code", exit_code, None),
        held=settings.get("hold", boolean, False),
        not_before=settings.get("deferral_time", partial(_start_time, submitter), None),
        at_once=settings.get("max_materialize", partial(whole_number, 0, 1 << 31), 0),
        resources=_counted_resources(settings),
        notify=_mail(settings),
    )


def _check_universe(settings: Settings, image: str | None) -> None:
    universe, line = settings.text("universe").lower(), settings.line("universe")
    if universe in LOCAL_UNIVERSES:
        settings.reading.notice(line, f"a {universe} job runs in the pool too, in a copy of this folder")
    elif universe in ("docker", "container"):
        if not image:
            raise Refused(line, f"the {universe} universe needs an image; add {universe}_image")
    elif universe not in ("", "vanilla"):
        cure = _OTHER_UNIVERSES.get(universe, "use vanilla, docker or container")
        raise Refused(line, f"the universe {clip(universe, 80)!r} is not supported; {cure}")
    if settings.get("machine_count", classads.number_of, 1) != 1:
        raise Refused(
            settings.line("machine_count"), f"machine_count is not supported; {_OTHER_UNIVERSES['parallel']}"
        )


def _docker_image(text: str) -> str:
    return text.strip('"').removeprefix("docker://")


def _image(submitter: Submitter, text: str) -> str:
    text = text.strip('"')
    if text.startswith("docker://"):
        return _docker_image(text)
    path = submitter.folder / text.removeprefix("file://")
    files = submitter.files
    is_unpacked = files.is_folder(path) and not files.exists(path / "oci-layout")
    if files.exists(path) and not is_unpacked and not text.endswith((".sif", ".simg", ".img")):
        return str(path)
    is_mirrored = text.startswith(_MIRROR_OF_DOCKER_HUB)
    source = text.removeprefix(_MIRROR_OF_DOCKER_HUB) if is_mirrored else "NAME"
    raise HarvesterError(
        f"Harvester cannot run {clip(text, 200)!r}, since it reads no Apptainer images; name the image that "
        f"it was built from, as in container_image = docker://{clip(source, 200)}, or a file from docker save"
    )


def _amount(most: int, text: str, cpus: int | None = None) -> int:
    """Evaluates a request as it stands before the job's first start."""
    if text.lower() == "undefined":
        return 0
    amount = math.ceil(classads.number_of(text, {"numjobstarts": 0, "requestcpus": cpus}))
    if not 0 <= amount <= most:
        raise HarvesterError(f"{clip(text, 80)} is out of range; ask for 0 to {most}")
    return amount


def _memory_bytes(cpus: int, text: str) -> int:
    if found := _MEMORY.fullmatch(text):
        text = str(float(found[1]) * 1024.0 ** ("KMGT".index(found[2].upper()) - 1))
    elif re.fullmatch(r"[0-9.,]+\s*[A-Za-z]*(\s*#.*)?", text) and not re.fullmatch("[0-9.]+", text):
        raise HarvesterError(f"{clip(text, 80)!r} is not a size; write it like 2GB, with no comment after it")
    return math.ceil(_amount(1 << 40, text, cpus) / _MEMORY_STEP_MIB) * _MEMORY_STEP_MIB << 20


def _copied_variables(submitter: Submitter, text: str) -> tuple[tuple[str, str], ...]:
    """`getenv` is true, false, or a list of patterns, of which those that start with `!` exclude."""
    if re.fullmatch("true|false|yes|no|[tf01]", text, re.IGNORECASE):
        text = "*" if boolean(text) else "!*"
    patterns = re.findall(r"[^\s,;]+", text.lower())[:1000]
    unwanted = [each[1:] for each in patterns if each.startswith("!")]
    wanted = [each for each in patterns if not each.startswith("!")] or ["*"]

    def matches(name: str, some: list[str]) -> bool:
        return any(fnmatchcase(name.lower(), pattern) for pattern in some)

    return tuple(
        (name, value)
        for name, value in submitter.variables.items()
        if matches(name, wanted) and not matches(name, unwanted)
        if name.lower() in wanted or not _OF_THE_SUBMITTER_ONLY.fullmatch(name)
    )


def _start_time(submitter: Submitter, text: str) -> float:
    now = int(submitter.now)
    return min(max(classads.number_of(text, {"currenttime": now, "qdate": now}), 0), 1e11)


def _requirement(settings: Settings) -> str | None:
    def is_known(machine: str) -> bool:
        return machine in settings.reading.submitter.ask_pool(None).machines

    require, left_out = settings.get("requirements", partial(requirements.translate, is_known), (None, ()))
    if left_out:
        spelling = {word.lower(): word for word in re.findall(r"\w+", settings.text("requirements"))}
        names = some_of([spelling.get(name, name) for name in left_out])
        settings.reading.notice(
            settings.line("requirements"),
            f"the conditions on {names} are passed over, since they choose among a site's own machines",
        )
    return require


def _counted_resources(settings: Settings) -> tuple[tuple[str, int], ...]:
    """As in HTCondor, a limit that the admin has not set holds no job back."""
    if not (wanted := settings.get("concurrency_limits", _limits, None)):
        return ()
    counted = {name.lower(): name for name in settings.reading.submitter.ask_pool(None).resources}
    if unknown := [name for name in wanted if name not in counted]:
        settings.reading.notice(
            settings.line("concurrency_limits"),
            f"the pool counts no {some_of(unknown)}, so that sets no limit",
        )
    return tuple((counted[name], count) for name, count in wanted.items() if name in counted)


def _limits(text: str) -> dict[str, int]:
    limits = {}
    for word in re.findall(r"[^\s,]+", text.lower()):
        if not (found := _LIMIT.fullmatch(word)) or not int(found[2] or 1):
            raise HarvesterError(f"{clip(word, 80)!r} is not a limit; write NAME, or NAME:2 for two of it")
        limits[found[1]] = int(found[2] or 1)
    return limits


def _mail(settings: Settings) -> tuple[str, ...]:
    when = settings.text("notification").lower() or "never"
    if when not in ("never", "always", "complete", "error", "start"):
        raise Refused(settings.line("notification"), "notification is Never, Always, Complete or Error")
    if when == "never":
        return ()
    address = settings.text("notify_user").strip('"<>')
    url = f"mailto:{address}"
    if not _ADDRESS.fullmatch(address):
        settings.pass_over("notification", "mail needs one whole address, as in notify_user = ada@lab.org")
    elif not settings.reading.submitter.ask_pool(url).may_notify:
        settings.pass_over("notify_user", "the pool's admin has not allowed mail to this address")
    else:
        if when != "complete":
            settings.reading.notice(settings.line("notification"), "one mail is sent, however the job ends")
        return (url,)
    return ()
