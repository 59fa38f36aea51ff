"""The Open Inference Protocol (KServe V2) over HTTP, with Triton's binary tensor extension."""

import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Request, Response
from numpy.typing import NDArray
from pydantic import BaseModel, Field, StrictInt, model_validator
from pydantic_core import to_json

import pcir
from pcir_serving import errors
from pcir_serving.access import Role
from pcir_serving.api.app import ANYONE, OCTETS, F, route
from pcir_serving.api.bodies import array_items, json_values, parse_json, stack_of, validated
from pcir_serving.api.scoring import ERRORS, score_upload
from pcir_serving.api.uploads import read_body, run_parser
from pcir_serving.inference.admission import Claim
from pcir_serving.schemas import ScoreAnswer, ScoreQuery
from pcir_serving.worker import worker_of

MODEL = "pcir"
_JSON_LENGTH = "Inference-Header-Content-Length"
_MAX_JSON_VALUES = 2**22  # Each takes up to 64 bytes once it is parsed.
_OUTPUTS = {"score": "FP32", "p_value": "FP64", "is_anomaly": "BOOL", "status": "BYTES"}
_NUMPY_TYPES = {"FP32": "<f4", "FP64": "<f8", "BOOL": "?"}
_LEVELS = {level: level for level in range(256)}  # Some clients write 7.0 for 7.
_CLIENT_PARAMETERS = ("binary_data_output", "priority", "timeout")
_TENSOR_PARAMETERS = {"binary_data", "binary_data_size", "content_type"}
_PLACE = 'Put site, slide and patient in the "parameters" beside "inputs"'


class _Part(BaseModel):
    """A part of a request. A misplaced `site` must not be passed over, and the patches scored."""

    parameters: Annotated[dict[str, Any], Field(max_length=16)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_unknown_field(cls, given: Any) -> Any:
        """Refuse at once, as pydantic would first build an error for each of a million fields."""
        if isinstance(given, dict) and (unknown := given.keys() - cls.model_fields.keys()):
            raise ValueError(f"it has no field {min(unknown)[:50]!r}. {_PLACE}")
        return given


class RequestInput(_Part):
    """The patches, as N×H×W×3 pixels: in `data`, or after the JSON with `binary_data_size`."""

    name: Literal["pixels"]
    datatype: Literal["UINT8"]
    shape: Annotated[list[StrictInt], Field(max_length=16)]
    data: list[Any] | None = None


class RequestOutput(_Part):
    """An output that is asked for. With `binary_data`, it follows the answer's JSON."""

    name: Literal["score", "p_value", "is_anomaly", "status"]


class InferenceRequest(_Part):
    """One batch of patches. Its parameters are `site`, `slide`, `patient` and `monitor`."""

    id: Annotated[str, Field(max_length=1024)] | None = None
    model_name: Literal["pcir"] | None = None  # KServe's client repeats it here.
    inputs: Annotated[list[RequestInput], Field(min_length=1, max_length=1)]
    outputs: Annotated[list[RequestOutput], Field(max_length=len(_OUTPUTS))] | None = None


def _of_model(method: str, path: str, *roles: Role, **schema: Any) -> Callable[[F], F]:
    """Route a path under the model's name, which `/versions/REVISION` may follow."""

    def add(endpoint: F) -> F:
        route(f"{method} /v2/models/{MODEL}{path}", *roles, **schema)(endpoint)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            route(f"{method} {model}{path}", *roles, include_in_schema=False)(endpoint)
        return endpoint

    return add


@route("GET /v2/health/live", ANYONE, name="server_live")
@route("GET /v2/health/ready", ANYONE, name="server_ready")
async def server_health(request: Request) -> dict[str, bool]:
    """Answer once the model is warm, since a worker takes no connection before that."""
    return {request.scope["path"].rpartition("/")[2]: True}


@route("GET /v2", "score", "monitor")
@route("GET /v2/", "score", "monitor", include_in_schema=False)
async def server_metadata() -> dict[str, Any]:
    """Describe the server, and the extensions of the protocol that it has."""
    extensions = ["binary_tensor_data", "model_configuration"]
    return {"name": "pcir", "version": pcir.__version__, "extensions": extensions}


@_of_model("GET", "", "score", "monitor")
async def model_metadata(request: Request) -> dict[str, Any]:
    """Describe the model's tensors. Its one version is the revision in service."""
    return {
        "name": MODEL,
        "versions": [_check_model(request)],
        "platform": "pcir",
        "inputs": [{"name": "pixels", "datatype": "UINT8", "shape": [-1, -1, -1, 3]}],
        "outputs": [{"name": n, "datatype": kind, "shape": [-1]} for n, kind in _OUTPUTS.items()],
    }


@_of_model("GET", "/config", "score", "monitor")
async def model_config(request: Request) -> dict[str, Any]:
    """Describe the same as a Triton model configuration, which `perf_analyzer` asks for."""
    model = await model_metadata(request)
    tensors: dict[str, list[Any]] = {"input": [], "output": []}
    for side, listed in tensors.items():
        for name, kind, shape in map(dict.values, model[f"{side}s"]):
            data_type = f"TYPE_{kind}".replace("BYTES", "STRING")
            listed.append({"name": name, "data_type": data_type, "dims": shape})
    return {"name": MODEL, "platform": "pcir", "backend": "pcir", "max_batch_size": 0, **tensors}


@_of_model("GET", "/ready", "score", "monitor")
async def model_ready(request: Request) -> dict[str, str | bool]:
    """Answer if the model is being served."""
    _check_model(request)
    return {"name": MODEL, "ready": True}


@_of_model("POST", "/infer", "score", body=InferenceRequest, takes=OCTETS, raises=ERRORS)
async def infer(request: Request) -> Response:
    """Score a tensor of patches."""
    worker = worker_of(request)
    _check_model(request)
    with Claim(worker.capacity) as claim:
        body = await read_body(request, claim)
        length = _json_length(request.headers.get(_JSON_LENGTH), len(body))
        asked, pixels = await run_parser(length, _parse, body, length)
        given = (asked.parameters or {}).items()
        options = {name: it for name, it in given if name not in _CLIENT_PARAMETERS}
        query = validated({**request.query_params, **options}, ScoreQuery)
        if query.heatmap:
            raise errors.InvalidParameter("No output holds a heat map. Ask POST /v1/score for one.")
        items = [item._replace(is_required=True) for item in array_items(pixels, worker.settings)]
        _check_model(request)  # A reload may have come while the body did.
        answer = await score_upload(request, claim, items, query)
    return _response(asked, answer)


def _check_model(request: Request) -> str:
    """Give the revision in service, unless the path names another model or version."""
    revision = worker_of(request).deployments.current.revision
    if (name := request.path_params.get("name", MODEL)) != MODEL:
        raise errors.NotFound(f'There is no model {name[:50]!r}. This server has "{MODEL}".')
    if (version := request.path_params.get("version", revision)) != revision:
        raise errors.NotFound(f'Version {version[:50]!r} is not served. "{revision}" is.')
    return revision


def _json_length(header: str | None, size: int) -> int:
    if header is None:
        return size
    if not (header.isdecimal() and len(header) < 20 and 0 < int(header) <= size):
        raise errors.MalformedBody(f"{_JSON_LENGTH} is {header[:50]}, in a body of {size} bytes.")
    return int(header)


def _parse(body: bytes, json_length: int) -> tuple[InferenceRequest, NDArray[np.uint8]]:
    text, data = body[:json_length], memoryview(body)[json_length:]
    if json_values(text) > _MAX_JSON_VALUES:
        raise errors.TooManyPixels(
            f"The JSON has over {_MAX_JSON_VALUES:,} values. Send the tensor as binary data, or "
            "fewer patches at a time."
        )
    asked = parse_json(text, InferenceRequest)
    for part in [*asked.inputs, *(asked.outputs or ())]:
        if unknown := (part.parameters or {}).keys() - _TENSOR_PARAMETERS:
            raise errors.InvalidParameter(f"A tensor cannot take {min(unknown)[:50]!r}. {_PLACE}.")
    [tensor] = asked.inputs
    shape, declared = tensor.shape, (tensor.parameters or {}).get("binary_data_size", 0)
    if declared != len(data) or (data and tensor.data):
        raise errors.MalformedBody(
            f"binary_data_size is {declared!s:.20}, and {len(data)} bytes follow the JSON. They "
            'must agree, and a tensor with binary data has no "data".'
        )
    values, tensor.data = tensor.data or [], None  # They take eight times the room of the pixels.
    return asked, stack_of(data or _flatten(values, shape), shape)


def _flatten(values: list[Any], shape: Sequence[int]) -> bytes:
    """Read JSON's values, flat or nested in the tensor's shape, as the protocol allows."""
    for size in shape[1:] if values and isinstance(values[0], list) else ():
        if not all(isinstance(row, list) and len(row) == size for row in values):
            raise errors.MalformedBody(f'"data" is nested otherwise than its shape, {shape}.')
        values = list(chain.from_iterable(values))
    try:
        return bytes(map(_LEVELS.__getitem__, values))
    except (KeyError, TypeError):
        raise errors.UnreadableImage('"data" must hold whole numbers from 0 to 255.') from None


def _response(asked: InferenceRequest, answer: ScoreAnswer) -> Response:
    all_binary = (asked.parameters or {}).get("binary_data_output", False)
    wanted: dict[str, Any] = {each.name: each.parameters or {} for each in asked.outputs or ()}
    outputs, tensors = [], []
    for name, parameters in (wanted or {name: {} for name in _OUTPUTS}).items():
        values = [getattr(result, name) for result in answer.results]
        output: dict[str, Any] = {"name": name, "datatype": _OUTPUTS[name], "shape": [len(values)]}
        if parameters.get("binary_data", all_binary):
            tensors.append(_pack(values, _OUTPUTS[name]))
            outputs.append(output | {"parameters": {"binary_data_size": len(tensors[-1])}})
        else:
            outputs.append(output | {"data": values})
    facts = {"model": answer.model, "revision": answer.revision, "drift": answer.drift.state}
    head: dict[str, Any] = {"model_name": MODEL, "model_version": answer.revision}
    head["parameters"] = facts | {"calibrated": answer.results[0].calibrated}
    text = to_json({**head, "outputs": outputs} | ({} if asked.id is None else {"id": asked.id}))
    if not tensors:
        return Response(text, media_type="application/json")
    headers = {_JSON_LENGTH: str(len(text))}
    return Response(b"".join([text, *tensors]), 200, headers, "application/octet-stream")


def _pack(values: Sequence[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, values))
    return np.array(values, _NUMPY_TYPES[datatype]).tobytes()
