"""Turns the value of `--image` into a job's environment."""

import shlex
from pathlib import Path

import msgspec

from harvester.client.dependencies.images import names
from harvester.client.dependencies.images.blob_cache import BlobCache
from harvester.client.dependencies.images.manifests import FoundImage
from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.host.terminal import notice
from harvester.model import Environment, Image, attachment_of_layer


def pin(name: str, selection: InputSelection, scratch: Path, *, runs_entrypoint: bool = False) -> Environment:
    """Returns the job's environment, and attaches the image's layers to the selection."""
    cache = BlobCache(scratch)
    try:
        found = _find(name, cache)
        fields = {
            "digest": found.digest,
            "platform": found.configuration.of_machines,
            "layers": found.layers,
            "variables": found.configuration.variables,
        }
        image = msgspec.convert(fields, Image)
    except (HarvesterError, OSError, msgspec.ValidationError) as error:
        raise HarvesterError(f"the image {name} cannot be used: {error}") from None
    cache.trim()
    for layer in image.layers:
        selection.attach(attachment_of_layer(layer), cache.path_of(layer))
    notice(f"image {name} for {found.configuration}, pinned as sha256:{image.digest}")
    entrypoint = found.configuration.entrypoint
    if runs_entrypoint:
        selection.entrypoint = tuple(entrypoint)
    elif entrypoint:
        notice(
            f"its entrypoint is not run; if the job needs it, start the command with {shlex.join(entrypoint)}"
        )
    return Environment(image=image)


def _find(name: str, cache: BlobCache) -> FoundImage:
    """Each kind's code is imported only once it is needed, since that takes longer than finding an image."""
    if archive := names.archive_named_by(name):
        from harvester.client.dependencies.images import archives

        return archives.read(archive, cache)
    from harvester.client.dependencies.images import registry

    return registry.pull(names.parse_reference(name), cache)
