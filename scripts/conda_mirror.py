"""Copies some packages of conda-forge, with all that they need, into a folder that tests serve on loopback.

Usage: python scripts/conda_mirror.py FOLDER SPECIFICATION...
"""

import asyncio
import json
import sys
from pathlib import Path

import rattler

from harvester.host.conda import archives, condarc


def main(folder: Path, specs: list[str]) -> None:
    source = condarc.read().address_of("conda-forge") or "conda-forge"
    system = rattler.VirtualPackage.detect()
    solving = rattler.solve([source], specs, virtual_packages=system, add_pip_as_python_dependency=True)
    records = asyncio.run(solving)
    channel = folder / "conda-forge"
    downloads = (
        archives.Download(each.url, channel / each.subdir / each.file_name, each.sha256.hex())
        for each in records
    )
    archives.download(downloads, rattler.Client.default_client())
    for subdir in {each.subdir for each in records}:
        listing = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": {}}
        for record in (each for each in records if each.subdir == subdir):
            fields = json.loads(record.to_json())
            kind = "packages.conda" if record.file_name.endswith(".conda") else "packages"
            listing[kind][record.file_name] = {key: fields[key] for key in fields.keys() - {"url", "channel"}}
        (channel / subdir / "repodata.json").write_text(json.dumps(listing))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
