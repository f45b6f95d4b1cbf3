"""Uploads the selected files, and submits the job."""

import os
import sys
from collections.abc import Callable
from typing import IO

from msgspec.structs import replace

from harvester.client.input_files import InputSelection
from harvester.client.login_environment import read_login
from harvester.client.platform_detection import platform_of
from harvester.client.upload import Upload
from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.formatting.units import format_size
from harvester.host.terminal import progress_bar
from harvester.jobs.request import JobRequest
from harvester.model import LONG_TEXT_MAX, Environment, JobSpec
from harvester.protocol import retry
from harvester.protocol.messages import Submit, Submitted
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import OnProgress, Transfer, lengths
from harvester_checkpoint.store import manifest, trees
from harvester_checkpoint.store.blobs import Blob, ReadChunk, digest_of, split, split_bytes
from harvester_checkpoint.store.manifest import Manifest

STDIN_BYTES_MAX = 256 << 20
_TRIES = 3


def spec_for(
    request: JobRequest, selection: InputSelection, environment: Environment | None, name: str
) -> JobSpec:
    """Completes a request with what is known of the submitter's machine. `submit` then adds the inputs."""
    folder = str(selection.root)
    files = (*selection.found.values(), *selection.packages.values())
    spec = replace(
        request.to_spec(selection.command, name),
        environment=environment,
        os=sys.platform,
        login=read_login(request.env),
        folder=folder if folder.isprintable() and len(folder) < LONG_TEXT_MAX else "",
        platform=platform_of(selection.program, files, environment),
    )
    if spec.image and spec.login:  # The image has locales of its own, or none.
        return replace(spec, platform=spec.image.platform, login=replace(spec.login, locales=()))
    return spec


def submit(
    channel: RpcClient,
    spec: JobSpec,
    selection: InputSelection,
    stdin: IO[bytes] | None,
    before_submitting: Callable[[], None] = lambda: None,
    notify: tuple[str, ...] = (),
    *,
    key: str | None = None,
) -> Submitted:
    with progress_bar("reading") as on_progress:
        upload, listed = _list_inputs(selection, stdin, on_progress)
    spec = replace(spec, inputs=manifest.dump(listed, upload.keep))
    return upload_and_submit(channel, spec, listed, upload.read, before_submitting, notify, key=key)


def upload_and_submit(
    channel: RpcClient,
    spec: JobSpec,
    listed: Manifest,
    read: ReadChunk,
    before_submitting: Callable[[], None] = lambda: None,
    notify: tuple[str, ...] = (),
    *,
    key: str | None = None,
) -> Submitted:
    """Submits a job whose inputs are `listed`, after sending the chunks that the coordinator lacks."""
    key = key or os.urandom(16).hex()  # With it, a repeat makes no second job.
    request = Submit(key, spec, notify)
    tries = 0

    def try_once() -> Submitted:
        nonlocal tries
        tries += 1
        with progress_bar("sending") as on_progress:
            Transfer(channel, on_progress).upload(lengths(spec.inputs) | listed.chunks(), read)
        before_submitting()
        return channel.call(request, Submitted)

    def was_swept_meanwhile(error: RequestError) -> bool:
        return error.cause is ErrorCode.INCOMPLETE and tries < _TRIES

    return retry.until_accepted(try_once, was_swept_meanwhile, wait=lambda: None)


def _list_inputs(
    selection: InputSelection, stdin: IO[bytes] | None, on_progress: OnProgress
) -> tuple[Upload, Manifest]:
    everything = (*selection.found.values(), *selection.packages.values(), *selection.attached_files.values())
    total = sum(found.status.st_size for found in everything if not selection.hashes.knows(found))
    done = 0

    def hash_chunk(data: bytes) -> bytes:
        nonlocal done
        done += len(data)
        on_progress(done, total)
        return digest_of(data)

    upload = Upload(selection, hash_chunk)
    entries = trees.with_hard_links((found, upload.add(found)) for found in selection.found.values())
    packages = tuple(map(upload.add, selection.packages.values()))
    attachments = {name: split_bytes(data, upload.keep) for name, data in selection.attachments.items()}
    attachments |= {name: upload.add_file(found) for name, found in selection.attached_files.items()}
    selection.hashes.save()
    piped = _read_stdin(stdin, upload) if stdin else None
    root = os.fsencode(selection.root.as_posix()) if selection.tasks else b""
    return upload, Manifest(
        entries,
        stdin=piped,
        packages=packages,
        attachments=attachments,
        root=root,
        redirections=selection.redirections,
    )


def _read_stdin(stdin: IO[bytes], upload: Upload) -> Blob:
    size = 0

    def keep(data: bytes) -> bytes:
        nonlocal size
        size += len(data)
        if size > STDIN_BYTES_MAX:
            raise HarvesterError(f"--stdin is over the limit of {format_size(STDIN_BYTES_MAX)}; use --input")
        return upload.keep(data)

    return split(stdin, keep)
