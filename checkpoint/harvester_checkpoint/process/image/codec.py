"""Turns an image's records into JSON and back. Decoding checks every value against its annotation.

A record is an object whose empty key names its type. Bytes are `{"": "bytes", "base64": ...}`.
"""

import binascii
import functools
import json
import types
from collections.abc import Callable
from typing import Any, get_args, get_origin

from harvester_checkpoint.process.errors import Unloadable
from harvester_checkpoint.process.image.records import VERSION, Job

_TYPE = ""
_Decoder = Callable[[Any], Any]


def encode(job: Job) -> bytes:
    return json.dumps(_plain(job), separators=(",", ":")).encode()


def decode(data: bytes) -> Job:
    try:
        document = json.loads(data)
        if (version := _expect(dict, document).get("version")) != VERSION:
            raise Unloadable(f"its image has format {version!r:.20}; upgrade Harvester to read it")
        job: Job = _decoder(Job)(document)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Unloadable(f"its image is malformed: {error!s:.200}") from error
    return job


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind is tuple:
        return [_plain(each) for each in value]
    if kind is bytes:
        return {_TYPE: "bytes", "base64": binascii.b2a_base64(value, newline=False).decode()}
    if isinstance(value, tuple):
        defaults = kind._field_defaults
        given = zip(kind._fields, value, strict=True)
        fields = {
            name: _plain(each) for name, each in given if name not in defaults or each != defaults[name]
        }
        return {_TYPE: kind.__name__, **fields}
    return value


@functools.cache
def _decoder(annotation: Any) -> _Decoder:
    if isinstance(annotation, types.UnionType):
        by_name = {member.__name__: _decoder(member) for member in get_args(annotation)}
        return lambda value: by_name[_type_name(value)](value)
    if get_origin(annotation) is tuple:
        return _tuple_decoder(get_args(annotation))
    if annotation is bytes:
        return lambda value: binascii.a2b_base64(_expect(dict, value)["base64"], strict_mode=True)
    if issubclass(annotation, tuple):
        return _record_decoder(annotation)
    return functools.partial(_expect, annotation)


def _tuple_decoder(members: tuple[Any, ...]) -> _Decoder:
    if members[-1] is ...:
        decode_item = _decoder(members[0])
        return lambda value: tuple(map(decode_item, _expect(list, value)))
    decoders = [_decoder(member) for member in members]
    return lambda value: tuple(each(item) for each, item in zip(decoders, _expect(list, value), strict=True))


def _record_decoder(record: Any) -> _Decoder:
    decoders = {name: _decoder(annotation) for name, annotation in record.__annotations__.items()}
    return lambda value: record(
        **{name: decoders[name](item) for name, item in _expect(dict, value).items() if name != _TYPE}
    )


def _type_name(value: Any) -> Any:
    if type(value) is dict:
        return value[_TYPE]
    return "tuple" if type(value) is list else type(value).__name__


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} stands where a {kind.__name__} should")
    return value
