"""Finds an installed conda environment by its name, and reads its exact builds from `conda-meta`."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harvester.client.dependencies.conda.contents import Archive, Contents, subdir_of
from harvester.client.dependencies.conda.memo import Memo, stamp_of
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.host.conda import condarc
from harvester.host.paths import is_conda_prefix
from harvester.host.terminal import notice

_USUAL_ROOTS = ("miniforge3", "mambaforge", "miniconda3", "anaconda3", "micromamba", ".local/share/mamba")
_ACTIVATION = "etc/conda/activate.d"
_R_LIBRARY = "lib/R/library"


class _Path(Struct, rename={"path": "_path"}):
    path: str = ""
    sha256: str | None = None


class _Paths(Struct):
    paths: list[_Path] = []


class _Link(Struct):
    source: str | None = None


class _Record(Struct):
    """What matters of a file in `conda-meta`."""

    url: str | None = None
    sha256: str | None = None
    md5: str | None = None
    link: _Link | None = None
    extracted_package_dir: str | None = None
    files: list[str] = []
    paths_data: _Paths | None = None


class _Packages(Struct):
    """All that the records of one environment say."""

    archives: list[Archive] = []
    installers: dict[str, str] = {}
    """This maps each `.dist-info` or `.egg-info` of theirs to the hash of its INSTALLER file, if known."""
    others: set[str] = set()
    """These activation scripts and R libraries are theirs."""


def named(name: str, folder: Path) -> Path | None:
    """Finds the environment that `conda activate` would, given a name or a path from this folder."""
    if "/" in name or os.sep in name:
        path = Path(os.path.abspath(folder / os.path.expanduser(name)))
        return path if is_conda_prefix(path) else None
    home = Path.home()
    active = [Path(prefix)] if (prefix := os.environ.get("CONDA_PREFIX")) else []
    roots = condarc.roots()
    roots += (each.parents[1] if each.parent.name == "envs" else each for each in active if _has_root(each))
    usual = [home / root for root in _USUAL_ROOTS]
    if name in ("base", "root"):
        return next(filter(is_conda_prefix, (*roots, *usual)), None)
    variables = (os.environ.get(each, "") for each in ("CONDA_ENVS_PATH", "CONDA_ENVS_DIRS"))
    chosen = (*(each for value in variables for each in value.split(os.pathsep)), *condarc.read().envs_dirs)
    folders = [Path(os.path.expanduser(os.path.expandvars(each))) for each in chosen if each]
    folders += (root / "envs" for root in (*roots, home / ".conda", *usual))
    candidates = [each / name for each in folders]
    with suppress(OSError):  # All three tools list here the environments that they have made.
        made = (home / ".conda/environments.txt").read_text("utf-8", "replace").splitlines()
        candidates += (path for path in map(Path, made) if path.match(f"envs/{name}"))
    return next(filter(is_conda_prefix, candidates), None)


def _has_root(prefix: Path) -> bool:
    return prefix.parent.name == "envs" or is_base(prefix)


def is_base(prefix: Path) -> bool:
    """Tells whether this is the environment that conda itself lives in, which many shells always activate."""
    is_active = os.environ.get("CONDA_PREFIX") == str(prefix)
    has_the_name = is_active and os.environ.get("CONDA_DEFAULT_ENV") == "base"
    return has_the_name or prefix in condarc.roots() or (prefix / "condabin").is_dir()


def records_in(prefix: Path) -> list[str]:
    return sorted(each.path for each in os.scandir(prefix / "conda-meta") if each.name.endswith(".json"))


def read(prefix: Path, memo: Memo) -> Contents:
    records = records_in(prefix)
    question = [(record, stamp_of(record)) for record in records]
    packages = memo.get(question, _Packages, lambda: _read_records(records))
    _report_r_packages(prefix, packages.others)
    scripts = sorted((prefix / _ACTIVATION).glob("*.bat" if sys.platform == "win32" else "*.sh"))
    own = (script for script in scripts if f"{_ACTIVATION}/{script.name}" not in packages.others)
    untouched = (info for info, sha256 in packages.installers.items() if _is_untouched(prefix / info, sha256))
    return Contents(
        subdir_of(packages.archives),
        tuple(packages.archives),
        _variables_of(prefix),
        tuple(map(condarc.read_text, own)),
        str(prefix),
        conda_made=frozenset(map(os.path.basename, untouched)),
    )


def _read_records(files: list[str]) -> _Packages:
    packages = _Packages()
    for file in files:
        try:
            record = msgspec.json.decode(Path(file).read_bytes(), type=_Record)
        except ValueError as error:
            raise HarvesterError(f"{file} is damaged ({error}); install that package again") from None
        if not record.url:
            raise HarvesterError(f"{file} does not say where the package came from; install it again")
        archive = Archive(record.url, record.sha256 or "", record.md5 or "")
        unpacked = record.extracted_package_dir or (record.link and record.link.source)
        kept_at = os.path.join(os.path.dirname(unpacked), archive.file) if unpacked else ""
        packages.archives.append(replace(archive, kept_at=kept_at))
        _note_files(record, packages)
    return packages


def _note_files(record: _Record, packages: _Packages) -> None:
    hashes = {each.path: each.sha256 for each in record.paths_data.paths} if record.paths_data else {}
    for path in (each.replace("\\", "/") for each in record.files):
        folder, _, name = path.rpartition("/")
        if folder.endswith((".dist-info", ".egg-info")):
            packages.installers[folder] = hashes.get(f"{folder}/INSTALLER") or ""
        elif name.endswith(".egg-info"):
            packages.installers[path] = ""
        elif folder == _ACTIVATION or (name == "DESCRIPTION" and path.startswith(_R_LIBRARY)):
            packages.others.add(path)


def _is_untouched(info: Path, sha256: str) -> bool:
    """Tells whether conda's build is still there, and pip has not put its own of that version in place."""
    try:
        installer = (info / "INSTALLER").read_bytes()
    except OSError:
        return True
    return installer.startswith(b"conda") or sha256 in ("", hashlib.sha256(installer).hexdigest())


def _variables_of(prefix: Path) -> dict[str, str]:
    """Returns what `conda env config vars set` has stored."""
    state = prefix / "conda-meta/state"
    try:
        stored = json.loads(condarc.read_text(state)).get("env_vars", {}) if state.exists() else {}
        return {name: str(value) for name, value in stored.items() if value != "***unset***"}
    except (ValueError, AttributeError) as error:
        raise HarvesterError(f"{state} is damaged: {error}") from None


def _report_r_packages(prefix: Path, of_packages: set[str]) -> None:
    present = (file.parent.name for file in prefix.glob(f"{_R_LIBRARY}/*/DESCRIPTION"))
    if added := sorted(name for name in present if f"{_R_LIBRARY}/{name}/DESCRIPTION" not in of_packages):
        notice(
            f"the job lacks the R packages that R itself installed ({some_of(added)}); get them from conda"
        )
