"""Errors as `application/problem+json` (RFC 9457). Each class's name is its code."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar, Self

from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field
from pydantic.alias_generators import to_snake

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
    headers: Mapping[str, str] | None

    def __init_subclass__(cls, status: int, headers: Mapping[str, str] | None = None) -> None:
        cls.status, cls.code, cls.headers = status, to_snake(cls.__name__), headers

    def response(self, as_v2: bool = False) -> Response:
        """Word the refusal as a problem, or as the Open Inference Protocol's error."""
        if as_v2:
            status = 400 if self.status == 422 else self.status
            return JSONResponse({"error": str(self)}, status, self.headers)
        title = HTTPStatus(self.status).phrase
        body = ProblemDetails(title=title, status=self.status, code=self.code, detail=str(self))
        return Response(body.model_dump_json(), self.status, self.headers, MEDIA_TYPE)


class MalformedBody(Problem, status=400):
    """The body is empty, broken off, or not the form, JSON or array that it claims to be."""


class Unauthorized(Problem, status=401, headers={"WWW-Authenticate": "Bearer"}):
    """The API key is missing or unknown."""


class Forbidden(Problem, status=403):
    """The key's role or a setting forbids this, or a keyless server has a foreign caller."""


class NotFound(Problem, status=404):
    """There is no such route, site, job, slide, shadow or earlier revision."""


class MethodNotAllowed(Problem, status=405):
    """The route does not take this method."""


class SlowUpload(Problem, status=408, headers={"Connection": "close"}):
    """The body did not arrive in time."""


class Conflict(Problem, status=409):
    """This cannot be done as things are: a job is not done, or a change is under way, for one."""


class CalibrationLost(Problem, status=409):
    """The new bundle lacks a served site's calibration. `force=true` goes on."""


class NoBetterThanChance(Problem, status=409):
    """The new bundle's check found it no better than chance. `force=true` goes on."""


class TooManyBytes(Problem, status=413, headers={"Connection": "close"}):
    """The body is over the limit. The connection closes, so that the rest is not read."""


class TooManyPatches(Problem, status=413):
    """The request holds too many patches."""


class TooManyPixels(Problem, status=413):
    """A patch, or all of them together, has too many pixels."""


class UnsupportedEncoding(Problem, status=415, headers={"Accept-Encoding": "gzip, deflate"}):
    """The body is compressed, but not with gzip or deflate."""


class InvalidParameter(Problem, status=422):
    """A query parameter or a field is unknown, or has a value that cannot be used."""

    @classmethod
    def of(cls, fault: Mapping[str, Any]) -> Self:
        """Word one of pydantic's validation errors."""
        message = fault.get("msg", "").removeprefix("Value error, ")
        cause = message[:1].lower() + message[1:]
        if fault["type"] == "extra_forbidden":
            cause = "this route takes no such parameter there"
        elif fault["type"] == "string_pattern_mismatch" and "[^" in fault["ctx"]["pattern"]:
            cause = "it holds a control character"
        place = ".".join(map(str, fault["loc"]))[:50] or "body"
        return cls(f'"{place}" is refused: {cause.removesuffix(".")}.')


class UnreadableImage(Problem, status=422):
    """A raw body is not an image or array that can be scored."""


class BadBundle(Problem, status=422):
    """The new bundle cannot be loaded. The old one goes on serving."""


class TooManyJobs(Problem, status=429, headers={"Retry-After": "30"}):
    """The queue of jobs is full."""


class Overloaded(Problem, status=429, headers={"Retry-After": "1"}):
    """The queue is full. Nothing was scored: send the request again after `Retry-After` seconds."""


class InternalError(Problem, status=500):
    """A fault in the server, which its log explains."""


class StateUnavailable(Problem, status=503, headers={"Retry-After": "5"}):
    """The state store cannot be reached. Scoring goes on."""


class NoRoom(Problem, status=507):
    """The server's disk is full, or cannot be written to. Scoring goes on."""
