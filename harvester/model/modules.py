"""What `module load` does in a job, for a module that the pool's admin has described."""

from msgspec import Struct


class Module(Struct, frozen=True, omit_defaults=True):
    """One that sets nothing says that jobs have its software already."""

    folders: dict[str, tuple[str, ...]] = {}
    """Each of these search paths, such as PATH, gets its folders at the front."""
    variables: dict[str, str] = {}
