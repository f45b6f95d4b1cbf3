"""A program that fetches archives from the agent's own source of conda packages. It unpacks nothing.

Usage: python -m harvester_agent.environments.conda.download LISTING FOLDER
"""

import os
import sys
from pathlib import Path

import msgspec

from harvester.errors import HarvesterError
from harvester.host.conda import condarc
from harvester.model import CondaPackage

MIRROR_VARIABLE = "HARVESTER_CONDA_MIRROR"
"""The address may hold a password, which a command line would show to this machine's other users."""
NO_SUCH_ARCHIVE = 3
"""The program exits with this if the job is at fault. With any other code, the machine or the network is."""


def place_of(package: CondaPackage, downloads: Path) -> Path:
    return downloads / package.sha256 / package.file


def main(listing: str, folder: str) -> int:
    from rattler import Channel, Client

    from harvester.host.conda import archives

    try:
        settings = condarc.read().with_mirror(os.environ.get(MIRROR_VARIABLE))
        os.environ.update(settings.network_variables())
        downloads = []
        for package in msgspec.json.decode(Path(listing).read_bytes(), type=list[CondaPackage]):
            channel, subdir = package.folder.split("/")
            address = settings.address_of(channel) or Channel(channel).base_url.rstrip("/")
            url = f"{address}/{subdir}/{package.file}"
            downloads.append(archives.Download(url, place_of(package, Path(folder)), package.sha256))
        os.umask(0o022)  # The guests' account unpacks them.
        archives.download(downloads, Client.default_client())
    except HarvesterError as error:
        print(error)
        return NO_SUCH_ARCHIVE if isinstance(error, archives.NoSuchArchive) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
