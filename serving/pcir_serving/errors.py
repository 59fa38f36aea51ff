"""Errors as `application/problem+json` (RFC 9457). Each class owns its status and its code."""

# ruff: noqa: RUF012 - No class's `headers` is ever changed.

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar, Self

from fastapi import Response

from pcir_serving.schemas import InferenceError, ProblemDetails

MEDIA_TYPE = "application/problem+json"


class Problem(Exception):
    """A refusal whose message is for the caller. The docstrings go into the OpenAPI schema."""

    status: ClassVar[int]
    code: ClassVar[str]
    headers: Mapping[str, str] = {}

    @classmethod
    def v2_status(cls) -> int:
        """Give the status in the Open Inference Protocol, where all bad input is a 400."""
        return 400 if cls.status == 422 else cls.status

    def response(self, as_v2: bool = False) -> Response:
        """Word the refusal as a problem, or as the Open Inference Protocol's error."""
        if as_v2:
            error = InferenceError(error=str(self)).model_dump_json()
            return Response(error, self.v2_status(), self.headers, "application/json")
        title = HTTPStatus(self.status).phrase
        body = ProblemDetails(title=title, status=self.status, code=self.code, detail=str(self))
        return Response(body.model_dump_json(), self.status, self.headers, MEDIA_TYPE)


class MalformedBody(Problem):
    """The body is empty, broken off, or not the form, JSON or array that it claims to be."""

    status, code = 400, "malformed_body"


class Unauthorized(Problem):
    """The API key is missing or unknown."""

    status, code = 401, "unauthorized"
    headers = {"WWW-Authenticate": "Bearer"}


class Forbidden(Problem):
    """The key's role or a setting forbids this, or a keyless server has a foreign caller."""

    status, code = 403, "forbidden"


class NotFound(Problem):
    """There is no such route, site, job, slide, shadow or earlier revision."""

    status, code = 404, "not_found"


class MethodNotAllowed(Problem):
    """The route does not take this method."""

    status, code = 405, "method_not_allowed"

    def __init__(self, allowed: str) -> None:
        super().__init__(f"Use {allowed} here.")
        self.headers = {"Allow": allowed}


class SlowUpload(Problem):
    """The body did not arrive in time."""

    status, code = 408, "slow_upload"
    headers = {"Connection": "close"}


class Conflict(Problem):
    """This cannot be done yet: the job is not done, or another reload is under way."""

    status, code = 409, "conflict"


class CalibrationLost(Problem):
    """The new bundle lacks a served site's calibration. `force=true` goes on."""

    status, code = 409, "calibration_lost"

    @classmethod
    def of(cls, sites: list[str]) -> Self:
        """Name the sites, and what follows for them."""
        return cls(
            f"It is not calibrated for {', '.join(map(repr, sites))}, as the model before it is, "
            "so the false-positive rate is not assured there. `pcir calibrate` adds a site."
        )


class NoBetterThanChance(Problem):
    """The new bundle's check found it no better than chance. `force=true` goes on."""

    status, code = 409, "no_better_than_chance"


class TooManyBytes(Problem):
    """The body is over the limit."""

    status, code = 413, "too_many_bytes"
    headers = {"Connection": "close"}  # The rest would otherwise be read, only to be dropped.


class TooManyPatches(Problem):
    """The request holds too many patches."""

    status, code = 413, "too_many_patches"


class TooManyPixels(Problem):
    """A patch, or all of them together, has too many pixels."""

    status, code = 413, "too_many_pixels"


class UnsupportedEncoding(Problem):
    """The body is compressed, but not with gzip or deflate."""

    status, code = 415, "unsupported_encoding"
    headers = {"Accept-Encoding": "gzip, deflate"}


class InvalidParameter(Problem):
    """A query parameter or a field is unknown, or has a value that cannot be used."""

    status, code = 422, "invalid_parameter"

    @classmethod
    def of(cls, fault: Mapping[str, Any]) -> Self:
        """Word one of pydantic's validation errors."""
        message = fault["msg"].removeprefix("Value error, ")
        cause = {
            "extra_forbidden": "this route takes no such parameter there",
            "string_pattern_mismatch": "it holds a control character",
        }.get(fault["type"], message[0].lower() + message[1:])
        place = ".".join(map(str, fault["loc"]))[:50] or "body"
        return cls(f'"{place}" is refused: {cause.removesuffix(".")}.')


class UnreadableImage(Problem):
    """A raw body is not an image or array that can be scored."""

    status, code = 422, "unreadable_image"


class BadBundle(Problem):
    """The new bundle cannot be loaded. The old one goes on serving."""

    status, code = 422, "bad_bundle"


class TooManyJobs(Problem):
    """The queue of jobs is full."""

    status, code = 429, "too_many_jobs"
    headers = {"Retry-After": "30"}


class Overloaded(Problem):
    """The queue is full. Nothing was scored: send the request again after `Retry-After` seconds."""

    status, code = 429, "overloaded"
    headers = {"Retry-After": "1"}


class InternalError(Problem):
    """A fault in the server, which its log explains."""

    status, code = 500, "internal_error"

    @classmethod
    def logged(cls) -> Self:
        """Word a fault whose traceback is in the log."""
        return cls("The server failed. Its log says why, under this answer's X-Request-ID.")


class StateUnavailable(Problem):
    """The state store cannot be reached. Scoring goes on."""

    status, code = 503, "state_unavailable"
    headers = {"Retry-After": "5"}


class NoRoom(Problem):
    """The server's disk is full, or cannot be written to. Scoring goes on."""

    status, code = 507, "no_room"


def documented(*problems: type[Problem], as_v2: bool = False) -> dict[int | str, dict[str, Any]]:
    """Give the OpenAPI `responses` of a route that may raise these."""
    media_type, model = (
        ("application/json", InferenceError) if as_v2 else (MEDIA_TYPE, ProblemDetails)
    )
    content = {media_type: {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}
    causes: dict[int, list[str]] = {}
    for problem in problems:
        status = problem.v2_status() if as_v2 else problem.status
        code = "" if as_v2 else f"`{problem.code}`: "
        causes.setdefault(status, []).append(f"{code}{problem.__doc__}")
    return {
        status: {"description": "\n\n".join(lines), "content": content}
        for status, lines in causes.items()
    }
