"""Errors as `application/problem+json` (RFC 9457). Each class owns its status and its code."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar

from fastapi import Response

from pcir_serving.schemas import ProblemDetails

MEDIA_TYPE = "application/problem+json"


class Problem(Exception):
    """A refusal whose message is for the caller. The docstrings go into the OpenAPI schema."""

    status: ClassVar[int]
    code: ClassVar[str]
    headers: ClassVar[Mapping[str, str]] = {}

    def response(self) -> Response:
        title = HTTPStatus(self.status).phrase
        body = ProblemDetails(title=title, status=self.status, code=self.code, detail=str(self))
        return Response(body.model_dump_json(), self.status, self.headers, MEDIA_TYPE)


class MalformedBody(Problem):
    """The body is empty, broken off, or not the multipart form or array that it claims to be."""

    status, code = 400, "malformed_body"


class Unauthorized(Problem):
    """The API key is missing or unknown."""

    status, code = 401, "unauthorized"
    headers: ClassVar = {"WWW-Authenticate": "Bearer"}


class Forbidden(Problem):
    """The server's settings do not allow this, whatever the key."""

    status, code = 403, "forbidden"


class NotFound(Problem):
    """There is no such route, site or job."""

    status, code = 404, "not_found"


class MethodNotAllowed(Problem):
    """The route does not take this method."""

    status, code = 405, "method_not_allowed"


class SlowUpload(Problem):
    """The body did not arrive in time."""

    status, code = 408, "slow_upload"
    headers: ClassVar = {"Connection": "close"}


class Conflict(Problem):
    """This cannot be done yet: the job is not done, or another reload is under way."""

    status, code = 409, "conflict"


class TooManyBytes(Problem):
    """The body is over the limit."""

    status, code = 413, "too_many_bytes"
    headers: ClassVar = {"Connection": "close"}  # Or the rest would be read, only to be dropped.


class TooManyPatches(Problem):
    """The request holds too many patches."""

    status, code = 413, "too_many_patches"


class TooManyPixels(Problem):
    """A patch, or all of them together, has too many pixels."""

    status, code = 413, "too_many_pixels"


class InvalidParameter(Problem):
    """A query parameter or form field is unknown, or has a value that cannot be used."""

    status, code = 422, "invalid_parameter"


class UnreadableImage(Problem):
    """A raw body is not an image or array that can be scored."""

    status, code = 422, "unreadable_image"


class BadBundle(Problem):
    """The bundle at the served path cannot be loaded. The old one goes on serving."""

    status, code = 422, "bad_bundle"


class TooManyJobs(Problem):
    """The queue of jobs is full."""

    status, code = 429, "too_many_jobs"
    headers: ClassVar = {"Retry-After": "30"}


class Overloaded(Problem):
    """The queue is full. Nothing was scored: send the request again after `Retry-After` seconds."""

    status, code = 429, "overloaded"
    headers: ClassVar = {"Retry-After": "1"}


class InternalError(Problem):
    """A fault in the server, which its log explains."""

    status, code = 500, "internal_error"


class StateUnavailable(Problem):
    """The state store cannot be reached. Scoring goes on."""

    status, code = 503, "state_unavailable"
    headers: ClassVar = {"Retry-After": "5"}


class NoRoom(Problem):
    """The server's disk is full, or cannot be written to. Scoring goes on."""

    status, code = 507, "no_room"


def documented(*problems: type[Problem]) -> dict[int | str, dict[str, Any]]:
    """The OpenAPI `responses` of a route that may raise these."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}
    causes: dict[int, list[str]] = {}
    for problem in problems:
        causes.setdefault(problem.status, []).append(f"`{problem.code}`: {problem.__doc__}")
    return {
        status: {"description": "\n\n".join(lines), "content": content}
        for status, lines in causes.items()
    }
