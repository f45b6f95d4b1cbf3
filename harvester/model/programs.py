"""What a job's command needs besides its environment: programs, shared libraries, and paths that it names."""

from typing import Annotated

from msgspec import Meta, Struct

from harvester.model.fields import PathText, ShortText

OWN_PROGRAMS = ".own/bin"
OWN_LIBRARIES = ".own/lib"
SYSTEM_LIBRARIES = ".own/system-libraries"
STAND_INS = ".own/stand-ins/bin"
"""These four are places in a job's folder of packages."""

PATH_VARIABLE = "HARVESTER_PATH"
"""In a job, this holds the folders that its environment and its own programs put first on PATH."""
_PREFIX_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX")
ACTIVATE_AGAIN = "; ".join(
    (
        f'export PATH="${{{PATH_VARIABLE}:+${PATH_VARIABLE}:}}$PATH"',
        *(
            f'[ -z "${{HARVESTER_{name}-}}" ] || export {name}="$HARVESTER_{name}"'
            for name in _PREFIX_VARIABLES
        ),
    )
)
"""These shell commands put them first again and undo `DEACTIVATE`. A login shell may have reset PATH too."""
DEACTIVATE = """\
[ -z "${{{variable}-}}" ] || {{
    _harvester_rest=$PATH:
    PATH=
    while [ -n "$_harvester_rest" ]; do
        case $_harvester_rest in
            "${variable}"/*) ;;
            *) PATH=${{PATH:+$PATH:}}${{_harvester_rest%%:*}} ;;
        esac
        _harvester_rest=${{_harvester_rest#*:}}
    done
    export HARVESTER_{variable}="${variable}"
    unset {variable}
}}
"""
"""These take the environment whose prefix is in a variable off PATH. `format` is given that name."""

_Paths = Annotated[tuple[PathText, ...], Meta(max_length=200)]
_MinorVersion = Annotated[int, Meta(ge=0, le=1000)]


class SystemLibrary(Struct, frozen=True, array_like=True):
    """A library of the submitter's system. A copy travels, for machines that lack it or have an older one."""

    name: Annotated[str, Meta(pattern=r"\A\w[\w.+-]*\Z", max_length=200)]
    versions: Annotated[tuple[ShortText, ...], Meta(max_length=200)]
    """The job's programs use these versions of its symbols."""
    glibc: _MinorVersion
    """The copy needs at least glibc 2 with this minor version."""
    is_required: bool
    """A program that the job's command names loads it, and not only some other file in the job's folder."""


class Programs(Struct, frozen=True, omit_defaults=True):
    """What the submitter has found that a job's command runs. All absolute paths are the submitter's."""

    system: _Paths = ()
    """The machine must have these programs. Each is a name or a path."""
    path: _Paths = ()
    library_path: _Paths = ()
    """These folders of the submitter's PATH and LD_LIBRARY_PATH belong on the job's too."""
    libraries: Annotated[tuple[SystemLibrary, ...], Meta(max_length=500)] = ()
    has_libraries: bool = False
    """Some libraries travel, of the system's or of the user's own."""
    glibc: _MinorVersion = 0
    """The user's compiled programs need at least glibc 2 with this minor version."""
    files: Annotated[dict[PathText, PathText], Meta(max_length=200)] = {}
    """At each of these paths the job finds a file from its folder of packages."""
    virtual_environments: _Paths = ()
    prefixes: _Paths = ()
    """At these paths it finds its environment, in the form of a virtual one or as it is."""
    is_active: bool = False
    """The virtual environment was active at submission, so it still is after its `deactivate`."""
    home: PathText = ""
    """What lies in this folder is found in the job's own home too."""
