"""What a job needs around it: a Python with its packages, and the settings of its submitter's login."""

from typing import Annotated

from msgspec import Meta, Struct

from harvester.model.conda import CondaEnvironment
from harvester.model.fields import Hex, LongText, PathText
from harvester.model.image import Image
from harvester.model.programs import Programs

_PIN_PATTERN = r"\A[A-Za-z0-9][\w.-]*==\w[\w.!+-]*( ; [\w .'\"()<>=!~*,+-]+)?\Z"
Pin = Annotated[str, Meta(pattern=_PIN_PATTERN, max_length=4000)]
"""A pin is a name, a version and perhaps a marker. The agent's uv reads it, so it is never a URL or flag."""

LOCALE_VARIABLES = (
    *("LANG", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
    *("LC_ADDRESS", "LC_IDENTIFICATION", "LC_MEASUREMENT", "LC_NAME", "LC_PAPER", "LC_TELEPHONE"),
)
IMPORT_FOLDERS_MAX = 100
UNLIMITED_STACK = -1
_VariableName = Annotated[str, Meta(pattern=r"\A[A-Z_]{1,32}\Z")]


class AttachedWheel(Struct, frozen=True, omit_defaults=True):
    """A wheel that travels among a job's attachments."""

    file_name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][\w.!+-]*\.whl\Z", max_length=250)]
    sha256: Hex
    is_required: bool = False
    """No index has this package. Otherwise a machine that the wheel does not suit turns to its index."""

    @property
    def attachment(self) -> str:
        return f"wheels/{self.file_name}"


class Environment(Struct, frozen=True, omit_defaults=True):
    """The software that a job needs, as it was pinned at submission. A provider on the agent builds it."""

    python: Annotated[str, Meta(pattern=r"\A3\.\d{1,2}\Z")] | None = None
    """This is the job's minor version of Python, if it needs one. `pins` are installed for it."""
    pins: Annotated[tuple[Pin, ...], Meta(max_length=5000)] = ()
    paths: Annotated[tuple[PathText, ...], Meta(max_length=IMPORT_FOLDERS_MAX)] = ()
    """The job also imports from these folders, which are inside its own."""
    conda: CondaEnvironment | None = None
    hashes: Annotated[dict[Pin, tuple[Hex, ...]], Meta(max_length=5000)] = {}
    """This maps a pin to the SHA-256 of each file that may be installed for it."""
    contents: Annotated[dict[LongText, Hex], Meta(max_length=5000)] = {}
    """This maps each package that the submitter has installed from an index to the digest of its files.

    The agent checks a pin that has no hashes against this.
    """
    wheels: Annotated[dict[Pin, AttachedWheel], Meta(max_length=5000)] = {}
    """These pins are installed from the job's own wheels, since some machine may be unable to fetch them."""
    programs: Programs | None = None
    image: Image | None = None
    """A job in a container image takes all of its software from there."""

    def content_of(self, pin: str) -> str | None:
        return self.contents.get(pin.partition("==")[0])

    @property
    def has_compiled_wheels(self) -> bool:
        """Says whether the job cannot do without a wheel that was built for its submitter's platform."""
        required = (wheel for wheel in self.wheels.values() if wheel.is_required)
        return not all(wheel.file_name.endswith("-any.whl") for wheel in required)

    @property
    def package_identity(self) -> object:
        """Returns all that decides which files are installed for the pins."""
        files = [(self.hashes.get(pin) or self.content_of(pin), self.wheels.get(pin)) for pin in self.pins]
        return self.pins, files

    @property
    def brings_python(self) -> bool:
        """Says whether the job's `python` is the same on every machine."""
        has_condas = self.conda is not None and self.conda.provides_python
        return self.python is not None or self.image is not None or has_condas

    @property
    def description(self) -> str:
        """Returns text that tells what has to be built from other builds. It is empty if nothing has."""
        if self.image:
            return " ".join(self.image.layers)
        archives = [package.sha256 for package in self.conda.packages] if self.conda else []
        return " ".join((str(self.python), *self.pins, *archives)) if self.pins or archives else ""


class Login(Struct, frozen=True):
    """The settings of the submitter's login that change what ordinary programs do. None is a secret."""

    variables: Annotated[dict[_VariableName, PathText], Meta(max_length=32)] = {}
    """These give the user's name, shell, kind of terminal, locale and time zone."""
    locales: Annotated[tuple[PathText, ...], Meta(max_length=32)] = ()
    """These are the locales that the job's variables name and that the submitter's machine has."""
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    stack_bytes: Annotated[int, Meta(ge=UNLIMITED_STACK, le=(1 << 63) - 1)] = 0
    """This is what `ulimit -s` allows, or 0 if that is not known."""
