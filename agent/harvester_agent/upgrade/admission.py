"""Decides whether this machine takes a release.

The agent asks first, so that it moves no guest in vain. The updater asks again, and only its answer counts.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from packaging import tags

from harvester.errors import HarvesterError, RequestError
from harvester.formatting.units import format_size
from harvester.membership import certificates
from harvester.membership.releases import Release
from harvester_agent.upgrade.folder import Outcome, Permission

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_SPARE_BYTES = 256 << 20


class Declined(HarvesterError):
    """The release may be sound, but this machine does not take it."""


def admit(signed: bytes, permission: Permission, outcome: Outcome) -> Release:
    release = _verify(signed, permission)
    if release.signed_at <= outcome.newest_signed_at:
        raise Declined(
            "it was signed before this machine's last install or upgrade; "
            "check both clocks, and run `harvester upgrade start` to sign it anew"
        )
    if release.python != PYTHON:
        raise Declined(f"it is for Python {release.python}, and this machine's agent runs on {PYTHON}")
    accepted = set(map(str, tags.sys_tags()))
    for group in release.wheel_tags:
        if accepted.isdisjoint(group):
            raise Declined(f"it has a package for {' or '.join(group)}, which this machine cannot run")
    if os.path.lexists(permission.coordinators_home):
        raise Declined("a coordinator shares this machine's program; run `harvester install` there")
    return release


def require_room(folder: Path, size_bytes: int) -> None:
    needed_bytes = size_bytes + _SPARE_BYTES
    if (free_bytes := shutil.disk_usage(folder).free) < needed_bytes:
        raise Declined(
            f"it needs {format_size(needed_bytes)} in {folder}, which has {format_size(free_bytes)}"
        )


def _verify(signed: bytes, permission: Permission) -> Release:
    for key in permission.keys:
        with contextlib.suppress(RequestError):
            return certificates.verify(signed, key, Release)
    raise Declined("it is not signed with a key that this machine was installed to trust")
