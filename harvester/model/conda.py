"""A conda environment, as it was pinned at submission."""

from typing import Annotated

from msgspec import Meta, Struct

from harvester.model.fields import PathText

CONDA_CHANNELS = "conda"
"""This is the kind of source that conda packages come from."""
CONDA_FORGE = "conda-forge"
PUBLIC_CHANNELS = (CONDA_FORGE, "bioconda", "nvidia", "pytorch")
"""Agents fetch the packages of these channels by themselves. All others travel with the job."""

_SUBDIR = r"(noarch|[a-z]{3,7}-[a-z0-9]{2,10})"
_FILE = r"\A\w[\w.!+=-]*\.(conda|tar\.bz2)\Z"
_FOLDER = rf"\A(({'|'.join(PUBLIC_CHANNELS)})/{_SUBDIR})?\Z"
_SYSTEMS = {"osx": "darwin", "win": "win32"}
_MACHINES = {"win-64": "AMD64", "win-arm64": "ARM64", "osx-64": "x86_64", "linux-64": "x86_64"}

_Name = Annotated[str, Meta(pattern=r"\A[^=\x00]+\Z", max_length=200)]
_Text = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z", max_length=32 << 10)]


class CondaPackage(Struct, frozen=True, array_like=True):
    """One archive. If the job has an attachment that is named by its hash, that is the archive."""

    file: Annotated[str, Meta(pattern=_FILE, max_length=240)]
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    folder: Annotated[str, Meta(pattern=_FOLDER)] = ""
    """The archive is in this folder of the agent's own source, if it is of a public channel."""

    @property
    def attachment(self) -> str:
        return f"conda/{self.sha256}"


class CondaEnvironment(Struct, frozen=True, omit_defaults=True):
    """The exact packages of a conda environment, and what activating it sets."""

    subdir: Annotated[str, Meta(pattern=rf"\A{_SUBDIR}\Z")]
    """This is conda's name for the platform, such as `linux-64`."""
    packages: Annotated[tuple[CondaPackage, ...], Meta(max_length=3000)]
    provides_python: bool = False
    """The job's Python is this environment's, and its pinned Python packages are installed into it."""
    prefix: PathText = ""
    """The submitter has the environment installed in this folder, if anywhere."""
    variables: Annotated[dict[_Name, _Text], Meta(max_length=200)] = {}
    scripts: Annotated[tuple[_Text, ...], Meta(max_length=32)] = ()
    """These are the texts of the user's own activation scripts, which run after those of the packages."""

    @property
    def platform(self) -> str:
        """Spells the platform as machines report theirs."""
        system, _, machine = self.subdir.partition("-")
        return f"{_SYSTEMS.get(system, system)}-{_MACHINES.get(self.subdir, machine)}"
