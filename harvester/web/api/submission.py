"""Submits a job that is described, files and all, by one request.

`remote-run` looks around the submitter's machine for files, programs, packages and variables. Nothing here
does, since the caller may be anybody who was given the token.
"""

import os
import shlex
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from litestar import Response, post, route
from litestar.params import JSONBody
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from harvester.client.submission import upload_and_submit
from harvester.errors import HarvesterError
from harvester.formatting.text import clip
from harvester.jobs.options import OPTIONS, Option
from harvester.jobs.request import JobRequest
from harvester.model import LONG_TEXT_MAX, check_command, check_saving
from harvester.model.views import JobView
from harvester.protocol.messages import Progress, Watch
from harvester.web import requirements
from harvester.web.api import CALLS_THE_POOL, MembersPool
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import KeepChunk, StoreError, digest_of, split_bytes

BODY_BYTES_MAX = 64 << 20
_LOCAL_OPTIONS = ("input", "extra", "image")
"""These read the submitter's own files or logins, so only `remote-run` has them."""
_OPTIONS = tuple(option for option in OPTIONS if option.name not in _LOCAL_OPTIONS)
_NAME_BYTES_MAX = 255


class BinaryFile(Struct, frozen=True, forbid_unknown_fields=True):
    base64: bytes
    executable: bool = False


def _field_for(option: Option) -> tuple[str, Any, None]:
    """Returns an option's name, type and default in a request. Its own parser checks the value later."""
    kind: Any = str | int | float
    description = f"As `remote-run --{option.name}`: {option.help}"
    if option.name == "env":
        kind = dict[str, str]  # A name alone would pass on this process's own variable.
        description = "Set these variables."
    elif option.parse is None:
        kind = bool
    elif option.repeats:
        kind = list[str]
    return option.name.replace("-", "_"), Annotated[kind | None, Meta(description=description)], None


class _CommandAndFiles(Struct, frozen=True, forbid_unknown_fields=True):
    command: Annotated[list[str], Meta(min_length=1, description="The program and its arguments.")]
    files: Annotated[
        dict[str, str | BinaryFile], Meta(description="The job's folder: text or bytes, by relative path.")
    ] = msgspec.field(default_factory=dict)


if TYPE_CHECKING:
    NewJob = _CommandAndFiles
else:
    NewJob = msgspec.defstruct("NewJob", map(_field_for, _OPTIONS), bases=(_CommandAndFiles,))


@post("/jobs", **CALLS_THE_POOL)
def submit_job(pool: MembersPool, data: JSONBody[NewJob]) -> JobView:
    """Submits a job, and answers with it. Its folder holds only the files that the request carries.

    Python packages are installed only from a `requirements.txt` among them, of plain names and versions.
    """
    request = _request_from(asdict(data))
    check_command(data.command, request.env)
    if not data.command[0]:
        raise HarvesterError("the command's first word is empty; name a program or a script")
    spec = request.to_spec(tuple(data.command), shlex.join(data.command))
    check_saving(spec)
    chunks: dict[bytes, bytes] = {}

    def keep(chunk: bytes) -> bytes:
        chunks[digest := digest_of(chunk)] = chunk
        return digest

    listed = manifest.Manifest(tuple(_entries(data.files, keep)))
    try:
        inputs = manifest.dump(listed, keep)
        manifest.load(inputs, chunks.__getitem__)
    except StoreError as error:
        raise HarvesterError(str(error)) from None
    spec = replace(spec, inputs=inputs)
    if requirements.FILE_NAME in data.files and not request.python:
        declared = _as_binary(data.files[requirements.FILE_NAME]).base64
        spec = replace(spec, environment=requirements.pin(declared, pool.folder.make("packages")))
    with pool.channel() as channel:
        submitted = upload_and_submit(channel, spec, listed, chunks.__getitem__, notify=request.notify)
        return channel.call(Watch(submitted.job), Progress).job


@route("/jobs", http_method="OPTIONS", status_code=HTTPStatus.NO_CONTENT, include_in_schema=False)
async def allowed_methods() -> Response[None]:
    """This is registered first, since Litestar's own answer would name only one of the path's methods."""
    return Response(None, headers={"Allow": "GET, OPTIONS, POST"})


def _request_from(fields: Mapping[str, Any]) -> JobRequest:
    keywords = {option.name: fields[option.name.replace("-", "_")] for option in _OPTIONS}
    if any("=" in name for name in keywords["env"] or ()):
        raise HarvesterError("the name of a variable in env cannot hold `=`")
    if os.path.dirname(python := str(keywords["python"] or "")) and not os.path.isabs(python):
        raise HarvesterError("python must be a program's name or an absolute path")
    try:
        return JobRequest.from_keywords(keywords, allowed=keywords)
    except ValueError as error:
        raise HarvesterError(str(error)) from None


def _entries(files: Mapping[str, str | BinaryFile], keep: KeepChunk) -> Iterator[manifest.Entry]:
    """Yields each file after the folders that contain it."""
    folders = {PurePosixPath()}
    for name, content in files.items():
        path = _checked_path(name)
        for folder in reversed(path.parents):
            if str(folder) in files:
                raise HarvesterError(f"files names {str(folder)!r} both as a file and as a folder")
            if folder not in folders:
                folders.add(folder)
                yield manifest.Folder(str(folder).encode())
        file = _as_binary(content)
        mode = 0o755 if file.executable else 0o644
        yield manifest.File(name.encode(), split_bytes(file.base64, keep), mode, time.time_ns())


def _as_binary(content: str | BinaryFile) -> BinaryFile:
    if isinstance(content, str):
        return BinaryFile(content.encode(), executable=content.startswith("#!"))
    return content


def _checked_path(name: str) -> PurePosixPath:
    parts = name.split("/")
    if "\0" in name or any(part in ("", ".", "..") or len(part.encode()) > _NAME_BYTES_MAX for part in parts):
        raise HarvesterError(f"{clip(name, 80)!r} cannot be in files; write a relative path like data/a.csv")
    if len(name) > LONG_TEXT_MAX:
        raise HarvesterError(f"a path in files has at most {LONG_TEXT_MAX} characters")
    return PurePosixPath(name)


HANDLERS = (allowed_methods, submit_job)
