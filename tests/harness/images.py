"""Builds container images from this machine's files, in each format that `--image` reads, and serves them."""

import gzip
import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from harness.waiting import until

INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
DATE = 1_600_000_000


def entry(name, kind=tarfile.REGTYPE, data=b"", mode=0o755, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode, info.linkname, info.mtime = kind, len(data), mode, str(target), DATE
    return info, data


def file(name, data=b"", mode=0o755):
    return entry(name, data=data if isinstance(data, bytes) else data.encode(), mode=mode)


def folder(name, mode=0o755):
    return entry(name, tarfile.DIRTYPE, mode=mode)


def link(name, target):
    return entry(name, tarfile.SYMTYPE, target=target)


def hard_link(name, target):
    return entry(name, tarfile.LNKTYPE, target=target)


def tar(*entries):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def programs(*names):
    """A layer with these programs of this machine in /bin, and the libraries that they need."""
    files = {f"bin/{name}": shutil.which(name) for name in names}
    listing = subprocess.run(["ldd", *files.values()], capture_output=True, text=True).stdout
    files |= {library[1:]: library for library in re.findall(r"(/\S+) \(0x", listing)}
    return tar(*(file(name, Path(source).read_bytes()) for name, source in files.items()))


def layer_of(root, *paths, without=()):
    """A layer with these parts of another system."""
    command = ["tar", "-C", root, "-c", *(f"--exclude={each}" for each in without), *paths]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def as_json(value):
    return json.dumps(value).encode()


class Image:
    def __init__(self, *layers, architecture="amd64", os="linux", compress=None, **defaults):
        """`defaults` are such as `Env` and `Entrypoint`."""
        self.layers = layers
        self.platform = {"architecture": architecture, "os": os}
        rootfs = {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]}
        self.configuration = as_json(self.platform | {"config": defaults, "rootfs": rootfs})
        self.blobs = {}
        compress = compress or (lambda layer: gzip.compress(layer, 1, mtime=0))
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": self._add(self.configuration, "application/vnd.oci.image.config.v1+json"),
            "layers": [
                self._add(compress(each), "application/vnd.oci.image.layer.v1.tar+gzip") for each in layers
            ],
        }
        self.layer_digests = [each["digest"].removeprefix("sha256:") for each in manifest["layers"]]
        self.descriptor = self._add(as_json(manifest), MANIFEST_TYPE)

    def _add(self, data, media_type):
        self.blobs[digest_of(data)] = data
        return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}

    def oci_archive(self):
        return oci_archive([self.descriptor], self.blobs)

    def docker_archive(self):
        """As Docker wrote it before its version 25, with a link for a layer that occurs again."""
        names = [f"{number:064x}/layer.tar" for number in range(len(self.layers))]
        first_names = dict(reversed(list(zip(self.layers, names, strict=True))))
        layers = (
            file(name, layer) if first_names[layer] == name else link(name, f"../{first_names[layer]}")
            for name, layer in zip(names, self.layers, strict=True)
        )
        manifest = [{"Config": "config.json", "RepoTags": ["lab/tool:1"], "Layers": names}]
        return tar(*layers, file("config.json", self.configuration), file("manifest.json", as_json(manifest)))


def index_of(*images):
    """Returns the descriptor of an index of platforms, and all of its blobs."""
    manifests = [image.descriptor | {"platform": image.platform} for image in images]
    index = as_json({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": manifests})
    blobs = {digest: data for image in images for digest, data in image.blobs.items()}
    descriptor = {"mediaType": INDEX_TYPE, "digest": digest_of(index), "size": len(index)}
    return descriptor, blobs | {digest_of(index): index}


def oci_archive(descriptors, blobs):
    return tar(
        file("oci-layout", as_json({"imageLayoutVersion": "1.0.0"})),
        *(file(f"blobs/{digest.replace(':', '/')}", data) for digest, data in blobs.items()),
        file("index.json", as_json({"schemaVersion": 2, "manifests": descriptors})),
    )


class Registry:
    """Debian's `docker-registry`, on loopback."""

    def __init__(self, lab):
        self._lab = lab
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(lab.root / "registry")}},
            "http": {"addr": "127.0.0.1:0"},
        }
        (lab.root / "registry.yml").write_bytes(as_json(settings))
        self.daemon = lab.start("registry", "docker-registry", "serve", lab.root / "registry.yml")
        listening = until(lambda: re.search(r"listening on ([\d.:]+)", self.daemon.err), "the registry")
        self.host = listening[1]

    def push(self, name, archive, *flags):
        """Pushes an OCI archive with skopeo, and returns the reference."""
        (source := self._lab.root / "pushed.tar").write_bytes(archive)
        copying = ("skopeo", "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false", *flags)
        subprocess.run([*copying, f"oci-archive:{source}", f"docker://{self.host}/{name}"], check=True)
        source.unlink()
        return f"{self.host}/{name}"
