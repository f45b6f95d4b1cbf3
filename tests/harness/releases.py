"""Small signed releases, and a desktop's folders as `harvester install --allow-upgrades` leaves them."""

import io
import zipfile

import msgspec

from harvester.membership import certificates
from harvester.membership.releases import Release
from harvester_agent.upgrade import admission
from harvester_agent.upgrade.folder import Outcome, Permission, UpgradeFolder
from harvester_checkpoint.store.blobs import split_bytes

SEED = bytes(range(32))
INSTALLED_AT = 1000
_MODULES = ("harvester_agent/daemon", "harvester_agent/install/updater", "harvester_coordinator/daemon")


def make_archive(extra=None):
    """It has the modules that an installer tries to import, with nothing in them."""
    files = {f"lib/python{admission.PYTHON}/site-packages/{module}.py": "" for module in _MODULES}
    with zipfile.ZipFile(data := io.BytesIO(), "w") as zipped:
        for name, text in (files | {"lib/edition": "new"} | (extra or {})).items():
            zipped.writestr(zipfile.ZipInfo(name), text)
    return data.getvalue()


def sign(archive, seed=SEED, **changes):
    release = Release("2.0", 2000, split_bytes(archive), 1000, admission.PYTHON, (("py3-none-any",),), 0)
    return certificates.sign(msgspec.structs.replace(release, **changes), seed)


def allow_upgrades(top):
    """Returns the updater's folder and the agent's home."""
    folder = UpgradeFolder(top / "program")
    folder.path.mkdir(parents=True)
    (home := top / "agent").mkdir()
    keys = (certificates.signing_key(bytes(32)), certificates.signing_key(SEED))
    permission = Permission(keys, str(home), str(top / "coordinator"), "agent.service", for_everyone=False)
    folder.permission_file.write_bytes(msgspec.json.encode(permission))
    folder.outcome_file.write_bytes(msgspec.json.encode(Outcome(INSTALLED_AT)))
    return folder, home
