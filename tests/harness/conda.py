"""Conda channels on loopback, with packages made on the spot and real ones fetched by scripts/test."""

import base64
import functools
import hashlib
import http.server
import io
import json
import os
import shutil
import tarfile
import threading

from harness.systems import SYSTEMS
from harvester.client.dependencies.conda.contents import own_subdir

MIRROR = SYSTEMS / "conda-mirror"
"""This holds the part of conda-forge that R, GSL and Python need."""
PIXI = SYSTEMS / "pixi/bin/pixi"
SUBDIR = own_subdir()


class Server:
    """Serves a folder of channels."""

    def __init__(self, folder, cleanup, login=None, token=None):
        """With a `login` such as "user:password", or a `token`, it answers only requests that carry it."""
        authorization = login and f"Basic {base64.b64encode(login.encode()).decode()}"
        self.folder = folder
        self.requests = requests = []
        folder.mkdir(exist_ok=True)

        class Handler(http.server.SimpleHTTPRequestHandler):
            def send_head(self):
                requests.append(self.path)
                lacks_token = token and not self.path.startswith(f"/t/{token}/")
                if lacks_token or (authorization and self.headers["Authorization"] != authorization):
                    return self.send_error(401)
                self.path = self.path.removeprefix(f"/t/{token}")
                del self.headers["If-Modified-Since"]  # Tests change a file twice within a second.
                return super().send_head()

            def log_message(self, *_):
                pass

        handler = functools.partial(Handler, directory=folder)
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cleanup.callback(server.server_close)
        cleanup.callback(server.shutdown)
        self.url = f"http://127.0.0.1:{server.server_port}"

    def channel(self, name):
        return Channel(self.folder / name)

    def with_real_packages(self):
        assert (MIRROR / "conda-forge").is_dir(), "scripts/test --full fetches the real packages"
        shutil.rmtree(self.folder / "conda-forge", ignore_errors=True)
        (self.folder / "conda-forge").symlink_to(MIRROR / "conda-forge")
        return self

    @property
    def downloads(self):
        return [os.path.basename(path) for path in self.requests if path.endswith((".conda", ".tar.bz2"))]


class Channel:
    def __init__(self, folder):
        self.folder = folder
        for subdir in ("noarch", SUBDIR):
            self._list(subdir, {})

    def package(self, name, version="1.0", files=None, depends=(), subdir=SUBDIR):
        """Publishes a package, and returns its record.

        Unless it is given files, it has one program, which prints its name and version. `@PREFIX@` in a file
        stands for the environment's folder.
        """
        files = files or {f"bin/{name}": f"#!/bin/sh\necho {name} {version}\n"}
        record = {"name": name, "version": version, "build": "0", "build_number": 0}
        record |= {"depends": list(depends), "subdir": subdir}
        paths = [
            {"_path": path, "path_type": "hardlink", "size_in_bytes": len(text.encode())}
            | {"sha256": hashlib.sha256(text.encode()).hexdigest()}
            | ({"prefix_placeholder": "@PREFIX@", "file_mode": "text"} if "@PREFIX@" in text else {})
            for path, text in files.items()
        ]
        info = {"info/index.json": record, "info/paths.json": {"paths": paths, "paths_version": 1}}
        file = self.folder / subdir / f"{name}-{version}-0.tar.bz2"
        file.parent.mkdir(exist_ok=True)
        with tarfile.open(file, "w:bz2") as archive:
            for member, text in ({name: json.dumps(each) for name, each in info.items()} | files).items():
                entry = tarfile.TarInfo(member)
                entry.size = len(text.encode())
                entry.mode = 0o755
                archive.addfile(entry, io.BytesIO(text.encode()))
        data = file.read_bytes()
        record |= {"sha256": hashlib.sha256(data).hexdigest(), "md5": hashlib.md5(data).hexdigest()}
        self._list(subdir, {file.name: record | {"size": len(data)}})
        return record | {"fn": file.name, "url": file.as_uri(), "files": list(files)}

    def _list(self, subdir, added):
        listing = self.folder / subdir / "repodata.json"
        listing.parent.mkdir(parents=True, exist_ok=True)
        known = json.loads(listing.read_text())["packages"] if listing.exists() else {}
        listing.write_text(json.dumps({"info": {"subdir": subdir}, "packages": known | added}))


def pretend_installed(prefix, *records):
    """Writes only the records of an environment, and returns the variables that activate it."""
    (prefix / "conda-meta").mkdir(parents=True, exist_ok=True)
    for record in records:
        name = "{name}-{version}-{build}.json".format(**record)
        (prefix / "conda-meta" / name).write_text(json.dumps(record))
    return {"CONDA_PREFIX": str(prefix), "CONDA_DEFAULT_ENV": prefix.name}
