"""Finds out whether this machine has Lmod, which gives shells the `module` command."""

from glob import glob

PROFILE_SCRIPTS = "/etc/profile.d/*lmod*.sh"
"""Lmod's packages and its manual both put the script that sets it up here."""


def has_lmod() -> bool:
    return bool(glob(PROFILE_SCRIPTS))
