"""Turns every failure into one shape of JSON, with a fitting status."""

import logging
from http import HTTPStatus
from typing import Any

from litestar import Request, Response
from litestar.exceptions import (
    HTTPException,
    MethodNotAllowedException,
    NotFoundException,
    SerializationException,
    ValidationException,
)
from litestar.openapi import ResponseSpec
from msgspec import Struct

from harvester.client.job_files import NoSuchFile
from harvester.errors import ErrorCode, HarvesterError, RequestError, Unreachable
from harvester.protocol.codec import Malformed
from harvester.protocol.stream import StreamBroken
from harvester_checkpoint.store.blobs import StoreError

_STATUSES = {
    ErrorCode.INVALID: HTTPStatus.BAD_REQUEST,
    ErrorCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    ErrorCode.DENIED: HTTPStatus.FORBIDDEN,
    ErrorCode.REVOKED: HTTPStatus.FORBIDDEN,
    ErrorCode.TOO_EARLY: HTTPStatus.CONFLICT,
    ErrorCode.ENDED: HTTPStatus.CONFLICT,
    ErrorCode.NO_ROOM: HTTPStatus.CONFLICT,
}
"""Any other refusal is the pool's trouble, and no fault of the request."""
_MEANINGS = {
    HTTPStatus.BAD_REQUEST: "The request is malformed, or makes no sense for this job or machine.",
    HTTPStatus.UNAUTHORIZED: "The token is missing or wrong.",
    HTTPStatus.FORBIDDEN: "This member may not do that, or the Host or Origin header is wrong.",
    HTTPStatus.NOT_FOUND: "There is no such thing, or it is another user's.",
    HTTPStatus.CONFLICT: "That cannot be done now.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The coordinator cannot be reached, or cannot answer.",
}
_SEND_JSON = 'send one like {"command": ["echo", "hello"]}'


class Problem(Struct, frozen=True):
    error: str
    """This names the cause and, where there is one, the next step."""


RESPONSES = {
    status.value: ResponseSpec(Problem, description=meaning, generate_examples=False)
    for status, meaning in _MEANINGS.items()
}
"""These are the failures that the OpenAPI description gives for an operation."""


def respond(request: Request[Any, Any, Any], error: Exception) -> Response[Problem]:
    match error:
        case ValidationException(extra=[{"key": "data", "message": "'data'"}]):  # Litestar found no body.
            return Response(Problem(f"the request has no body; {_SEND_JSON}"), status_code=error.status_code)
        case HTTPException(__cause__=SerializationException()):
            reason = f"the body is not valid JSON ({error.detail}); {_SEND_JSON}"
            return Response(Problem(reason), status_code=error.status_code)
        case NotFoundException() | MethodNotAllowedException():
            reason = "there is no such route; GET /api/v1/openapi.json lists them"
            return Response(Problem(reason), status_code=error.status_code, headers=error.headers)
        case ValidationException(extra=list(details)):
            reasons = (": ".join(filter(None, (each.get("key"), each.get("message")))) for each in details)
            return Response(Problem("; ".join(reasons)), status_code=error.status_code)
        case HTTPException():
            return Response(Problem(error.detail), status_code=error.status_code, headers=error.headers)
        case RequestError():
            status = _STATUSES.get(error.cause, HTTPStatus.SERVICE_UNAVAILABLE)
        case NoSuchFile():
            status = HTTPStatus.NOT_FOUND
        case Unreachable() | StoreError() | StreamBroken() | Malformed():
            status = HTTPStatus.SERVICE_UNAVAILABLE
        case HarvesterError():
            status = HTTPStatus.BAD_REQUEST
        case _:
            logging.error("%s %r failed", request.scope.get("method"), request.url.path, exc_info=error)
            reason = "the server has failed; the terminal of `harvester web` has the details"
            return Response(Problem(reason), status_code=HTTPStatus.INTERNAL_SERVER_ERROR)
    return Response(Problem(str(error)), status_code=status)
