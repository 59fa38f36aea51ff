"""Errors as `application/problem+json` (RFC 9457). Each class owns its status and its code."""

# ruff: noqa: RUF012 - No class's `headers` is ever changed.

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar, Self

from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field

MEDIA_TYPE = "application/problem+json"


class ProblemDetails(BaseModel):
    """An error, after RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="The kind of error, for programs. More may be added.")
    detail: str = Field(description="What was found and what to do, for people.")


class Problem(Exception):
    """A refusal whose message is for the caller. The docstrings go into the reference."""

    status: ClassVar[int]
    code: ClassVar[str]
    headers: Mapping[str, str] = {}

    def __init_subclass__(cls, status: int, code: str) -> None:
        cls.status, cls.code = status, code

    def response(self, as_v2: bool = False) -> Response:
        """Word the refusal as a problem, or as the Open Inference Protocol's error."""
        if as_v2:
            status = 400 if self.status == 422 else self.status
            return JSONResponse({"error": str(self)}, status, self.headers)
        title = HTTPStatus(self.status).phrase
        body = ProblemDetails(title=title, status=self.status, code=self.code, detail=str(self))
        return Response(body.model_dump_json(), self.status, self.headers, MEDIA_TYPE)


class MalformedBody(Problem, status=400, code="malformed_body"):
    """The body is empty, broken off, or not the form, JSON or array that it claims to be."""


class Unauthorized(Problem, status=401, code="unauthorized"):
    """The API key is missing or unknown."""

    headers = {"WWW-Authenticate": "Bearer"}


class Forbidden(Problem, status=403, code="forbidden"):
    """The key's role or a setting forbids this, or a keyless server has a foreign caller."""


class NotFound(Problem, status=404, code="not_found"):
    """There is no such route, site, job, slide, shadow or earlier revision."""


class MethodNotAllowed(Problem, status=405, code="method_not_allowed"):
    """The route does not take this method."""


class SlowUpload(Problem, status=408, code="slow_upload"):
    """The body did not arrive in time."""

    headers = {"Connection": "close"}


class Conflict(Problem, status=409, code="conflict"):
    """This cannot be done yet: the job is not done, or another reload is under way."""


class CalibrationLost(Problem, status=409, code="calibration_lost"):
    """The new bundle lacks a served site's calibration. `force=true` goes on."""


class NoBetterThanChance(Problem, status=409, code="no_better_than_chance"):
    """The new bundle's check found it no better than chance. `force=true` goes on."""


class TooManyBytes(Problem, status=413, code="too_many_bytes"):
    """The body is over the limit."""

    headers = {"Connection": "close"}  # The rest would otherwise be read, only to be dropped.


class TooManyPatches(Problem, status=413, code="too_many_patches"):
    """The request holds too many patches."""


class TooManyPixels(Problem, status=413, code="too_many_pixels"):
    """A patch, or all of them together, has too many pixels."""


class UnsupportedEncoding(Problem, status=415, code="unsupported_encoding"):
    """The body is compressed, but not with gzip or deflate."""

    headers = {"Accept-Encoding": "gzip, deflate"}


class InvalidParameter(Problem, status=422, code="invalid_parameter"):
    """A query parameter or a field is unknown, or has a value that cannot be used."""

    @classmethod
    def of(cls, fault: Mapping[str, Any]) -> Self:
        """Word one of pydantic's validation errors."""
        message = fault["msg"].removeprefix("Value error, ")
        cause = message[0].lower() + message[1:]
        if fault["type"] == "extra_forbidden":
            cause = "this route takes no such parameter there"
        elif fault["type"] == "string_pattern_mismatch" and "[^" in fault["ctx"]["pattern"]:
            cause = "it holds a control character"
        place = ".".join(map(str, fault["loc"]))[:50] or "body"
        return cls(f'"{place}" is refused: {cause.removesuffix(".")}.')


class UnreadableImage(Problem, status=422, code="unreadable_image"):
    """A raw body is not an image or array that can be scored."""


class BadBundle(Problem, status=422, code="bad_bundle"):
    """The new bundle cannot be loaded. The old one goes on serving."""


class TooManyJobs(Problem, status=429, code="too_many_jobs"):
    """The queue of jobs is full."""

    headers = {"Retry-After": "30"}


class Overloaded(Problem, status=429, code="overloaded"):
    """The queue is full. Nothing was scored: send the request again after `Retry-After` seconds."""

    headers = {"Retry-After": "1"}


class InternalError(Problem, status=500, code="internal_error"):
    """A fault in the server, which its log explains."""


class StateUnavailable(Problem, status=503, code="state_unavailable"):
    """The state store cannot be reached. Scoring goes on."""

    headers = {"Retry-After": "5"}


class NoRoom(Problem, status=507, code="no_room"):
    """The server's disk is full, or cannot be written to. Scoring goes on."""


def documented(*kinds: type[Problem]) -> dict[int | str, dict[str, Any]]:
    """Give a route's `responses` for its own errors. The app adds those that many routes share."""
    statuses = {kind.status for kind in kinds}
    said = {s: [f"`{k.code}`: {k.__doc__}" for k in kinds if k.status == s] for s in statuses}
    return {status: {"description": "\n\n".join(said[status])} for status in sorted(said)}
