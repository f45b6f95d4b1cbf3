"""Installs a signed release, tries it, and goes back if it fails. This is the only privileged step.

systemd runs it, outside the agent's service, when the agent leaves a request. It trusts nothing in the
agent's home: it checks the signature against the pinned keys, and each byte of the archive as it copies it.

It may be cut off at any moment, so the disk always says how far it has got:

| on the disk | it means | the next start |
|---|---|---|
| `work/`, with no `fallback` | The installed program is untouched. | deletes what was begun |
| `work/fallback` | The agent may have been stopped. | starts it |
| `work/stored-files` | A new agent may have converted the agent's files. | puts those back |
| `work/old` | The new program may be in place, unproven. | puts the old one back |
| the outcome `upgraded` | The new program has passed its trial. | only deletes `work/` |

The unit names this module, and an old unit starts a new release's updater, so its name and arguments stay.
"""

import contextlib
import errno
import logging
import os
import shutil
import stat
import sys
import time
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from harvester.errors import HarvesterError
from harvester.host.paths import python_in
from harvester.membership import releases
from harvester.membership.releases import Release
from harvester.model.upgrades import UpgradeState
from harvester.protocol.messages import SIGNED_RELEASE_BYTES_MAX
from harvester_agent.install import program, release_archive, steps
from harvester_agent.install.agent_service import AgentService
from harvester_agent.install.trial import Trial
from harvester_agent.install.updater_units import MODULE
from harvester_agent.upgrade import admission
from harvester_agent.upgrade.folder import ARCHIVE, REQUEST, Outcome, UpgradeFolder
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

_LOOK_EVERY_S = 2.0
_ROOM_PER_UNPACKED_BYTE = 2
"""Bytecode and partly filled blocks take room too."""

_log = logging.getLogger(MODULE)


class Updater:
    def __init__(self, folder: UpgradeFolder, agent: AgentService) -> None:
        self._folder = folder
        self._agent = agent
        self._new = program.staging_folder(folder.program)
        self._old = folder.work / "old"
        self._signed = folder.work / "release"
        self._saved_files = folder.work / "stored-files"

    def prepare(self) -> bool:
        """Builds the requested release beside the program, and returns whether there is one to try."""
        self._clear_up()
        if not (signed := self._take_request()):
            return False
        outcome = self._folder.outcome()
        if (release_id := releases.id_of(signed)) == outcome.release_id:
            return False
        try:
            self._build(signed, admission.admit(signed, self._folder.permission(), outcome))
        except (HarvesterError, OSError) as error:
            self._clear_up()
            is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            is_declined = is_full or isinstance(error, admission.Declined)
            state = UpgradeState.DECLINED if is_declined else UpgradeState.FAILED
            self._record(replace(outcome, release_id=release_id), state, f"{error}; nothing was changed")
            return False
        return True

    def try_release(self) -> None:
        """Replaces the program, and keeps the new one only if its agent passes the trial."""
        signed = self._signed.read_bytes()
        release = admission.admit(signed, self._folder.permission(), self._folder.outcome())
        # The time is stored first, so that a release which fails is not tried again until it is signed anew.
        outcome = Outcome(release.signed_at, self._folder.outcome().content_id, releases.id_of(signed))
        try:
            self._record(outcome, UpgradeState.INSTALLING, f"trying the agent of {release.version}")
            self._agent.stop()
            disk.write_atomically(self._saved_files, self._agent.save_files())
            self._move(self._folder.program, self._old)
            self._move(self._new, self._folder.program)
            self._agent.start()
            self._watch(release)
        except (HarvesterError, OSError) as error:
            self._go_back(str(error))
        else:
            self._record(replace(outcome, content_id=release.content_id), UpgradeState.UPGRADED, "")
        self._clear_up()

    def recover(self) -> None:
        """Finishes what a reboot, a power cut or a crash of the updater has interrupted."""
        if self._folder.outcome().state is UpgradeState.INSTALLING:
            self._go_back("the machine or its updater stopped during the trial")
        self._clear_up()

    def _take_request(self) -> bytes:
        request = Path(self._folder.permission().home, REQUEST)
        try:
            with _open_untrusted(request) as file:
                return file.read(SIGNED_RELEASE_BYTES_MAX)
        except (HarvesterError, OSError):
            return b""
        finally:
            with contextlib.suppress(OSError):
                request.unlink()

    def _build(self, signed: bytes, release: Release) -> None:
        folder = self._folder
        permission = folder.permission()
        needed_bytes = release.archive.size + _ROOM_PER_UNPACKED_BYTE * release.unpacked_bytes
        admission.require_room(folder.path, needed_bytes)
        folder.work.mkdir()
        archive = folder.work / "archive"
        _copy_checked(Path(permission.home, ARCHIVE), archive, release)
        unpack = partial(release_archive.unpack, archive)
        program.build(folder.program, for_everyone=permission.for_everyone, fill=unpack)
        archive.unlink()
        for record in (folder.program / steps.JOURNAL, *folder.program.glob("applied-*")):
            if record.exists():
                shutil.copy(record, self._new)
        program.point_at(self._new, self._new, folder.program)
        self._signed.write_bytes(signed)

        unfinished = disk.scratch_beside(folder.fallback)
        shutil.copytree(folder.program, unfinished, symlinks=True, copy_function=os.link)
        program.point_at(unfinished, folder.program, folder.fallback)
        steps.call("sync", "--file-system", folder.work)
        self._move(unfinished, folder.fallback)

    def _watch(self, release: Release) -> None:
        trial = Trial(release.trial_s, time.monotonic())
        while True:
            sighting = self._agent.look()
            try:
                if trial.has_passed(sighting, time.monotonic()):
                    return
            except HarvesterError as failure:
                if not (last_error := self._agent.last_error()):
                    raise
                raise HarvesterError(f"{failure} ({last_error})") from None
            time.sleep(_LOOK_EVERY_S)

    def _go_back(self, why: str) -> None:
        """If any step of this fails, systemd starts the updater again, and it goes on from there."""
        if self._old.exists():
            self._agent.stop()
            disk.remove(self._folder.program)  # On a full disk, this makes the room for what follows.
            self._move(self._old, self._folder.program)
        disk.remove(self._new)
        if self._saved_files.exists():
            self._agent.stop()
            self._agent.restore_files(self._saved_files.read_bytes())
            self._saved_files.unlink()
        self._agent.start()
        if (outcome := self._folder.outcome()).state is UpgradeState.INSTALLING:
            self._record(outcome, UpgradeState.FAILED, f"{why}; the machine went back")

    def _record(self, outcome: Outcome, state: UpgradeState, detail: str) -> None:
        _log.info("%s", ": ".join(filter(None, (state, detail))))
        record = msgspec.json.encode(replace(outcome, state=state, detail=detail))
        steps.write_whole(self._folder.outcome_file, record)

    def _clear_up(self) -> None:
        if self._folder.fallback.exists():  # No start may ever run a fallback that is half deleted.
            self._move(self._folder.fallback, disk.scratch_beside(self._folder.fallback))
        disk.remove(self._new)
        disk.remove(self._folder.work)

    @staticmethod
    def _move(source: Path, target: Path) -> None:
        source.rename(target)
        disk.sync_all([source.parent, target.parent])


def _open_untrusted(path: Path) -> BinaryIO:
    """Opens a file in the agent's home, unless it is a link, a pipe or a device."""
    if sys.platform == "win32":
        raise HarvesterError("the updater needs Linux")
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise HarvesterError(f"{path} is not a plain file")
    return open(descriptor, "rb")


def _copy_checked(source: Path, target: Path, release: Release) -> None:
    """Copies the archive. Only bytes that have matched their signed digest are ever written."""
    with _open_untrusted(source) as untrusted, target.open("xb") as copy:
        for digest, _, length in release.archive.spans():
            if digest_of(data := untrusted.read(length)) != digest:
                raise HarvesterError("the archive is not what the admin signed")
            copy.write(data)


def main(step: str, installed: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    os.umask(0o022)
    folder = UpgradeFolder(Path(installed))
    updater = Updater(folder, AgentService(folder))
    if step == "try":
        updater.try_release()
    elif step == "recover":
        updater.recover()
    elif updater.prepare():
        python = str(python_in(folder.fallback))
        os.execv(python, [python, "-I", "-m", MODULE, "try", installed])


if __name__ == "__main__":
    main(*sys.argv[1:])
