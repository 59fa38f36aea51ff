"""Takes the patches out of a body, in memory: an image, an array, a form or JSON.

Only images' headers are read here. Pixels are decoded on the inference threads.
"""

import base64
import codecs
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header
from numpy.lib import format as npy
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from pcir.errors import ImageError
from pcir.imaging.decode import image_size, npy_header
from pcir.imaging.formats import USE_SLIDE_SCORING, ImageTooLarge
from pcir.parallel import retry_npy
from pcir_serving import errors
from pcir_serving.schemas import EncodedImages
from pcir_serving.settings import Settings

M = TypeVar("M", bound=BaseModel)

FIELD = "images"
_HINT = f'Put each patch in a field named "{FIELD}", and all else in the query string.'


class SentPatch(NamedTuple):
    """One patch as it was sent, the pixels that decoding it will make, and any known fault.

    If one that `is_required` is rejected, its whole request fails.
    """

    name: str
    image: bytes | NDArray[np.uint8]
    pixels: int
    fault: str | None = None
    is_required: bool = False


def patches_in(body: bytes, content_type: str, settings: Settings) -> list[SentPatch]:
    """Parse a body. Only a form needs its Content-Type, which callers often get wrong."""
    media, options = parse_options_header(content_type)
    if media == "multipart/form-data" and options.get("boundary"):
        return _form_items(body, options["boundary"], settings)
    if not body or body.startswith(b"--"):
        raise errors.MalformedBody(
            "The body is empty, or a form whose Content-Type is not multipart/form-data with a "
            f"boundary. Send an image, a .npy array, or a form or JSON with {FIELD}."
        )
    if body.startswith(npy.MAGIC_PREFIX):
        return array_items(_read_npy(body), settings)
    is_json = body[:256].removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))
    if is_json and (media == "application/json" or b'"images"' in body):
        return base64_items(parse_images(body, EncodedImages, settings).images, settings)
    try:
        size = image_size(body)
    except ImageError as error:
        kind = errors.TooManyPixels if isinstance(error, ImageTooLarge) else errors.UnreadableImage
        raise kind(f"The body cannot be scored: {error}.") from None
    _check_side(size, settings)
    return [SentPatch("0", body, math.prod(size), is_required=True)]


def parse_json(data: bytes, model: type[M]) -> M:
    """Parse and validate JSON, naming the first fault."""
    try:
        parsed = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise errors.MalformedBody(f"The body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise errors.MalformedBody(f"Send a JSON object with {', '.join(model.model_fields)}.")
    return validated(parsed, model)


def validated(given: Mapping[str, Any], model: type[M]) -> M:
    """Validate a body or a query, naming the first fault."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise errors.InvalidParameter.of(error.errors(include_input=False)[0]) from None


def json_values(data: bytes) -> int:
    """Bound the number of values in JSON from above, without building any of them."""
    return sum(map(data.count, (b",", b"[", b"{")))


def parse_images(data: bytes, model: type[M], settings: Settings) -> M:
    """Do `parse_json`, unless it lists so many images that parsing would take much memory."""
    _check_count((json_values(data) - 1024) // 2, settings)  # A data URL and a name have commas.
    return parse_json(data, model)


def base64_items(images: Sequence[str], settings: Settings) -> list[SentPatch]:
    """Decode base64 images or data URLs. One that is not base64 will be a rejected result."""
    _check_count(len(images), settings)
    items = []
    for index, text in enumerate(images):
        encoded = text.partition(",")[2] if text.startswith("data:") else text
        try:
            packed = encoded.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
            data = base64.b64decode(packed + b"=" * (-len(packed) % 4), b"-_", validate=True)
        except ValueError:
            items.append(SentPatch(str(index), b"", 0, "it is not base64"))
        else:
            items.append(_file_item(str(index), data, settings))
    return items


def array_items(stack: NDArray[np.uint8], settings: Settings) -> list[SentPatch]:
    """Split an N×H×W×3 array into patches, which are views of it."""
    count, height, width, _ = stack.shape
    _check_count(count, settings)
    _check_side((width, height), settings)
    return [SentPatch(str(index), patch, height * width) for index, patch in enumerate(stack)]


def _form_items(body: bytes, boundary: str, settings: Settings) -> list[SentPatch]:
    """Starlette's parser would drop a cut-off last part, and decode a nameless one as text."""
    files: list[tuple[str, list[bytes]]] = []
    try:  # Latin-1 takes any bytes, so that a file's name cannot fail the form.
        with PushMultipartParser(boundary, header_charset="latin-1") as parser:
            for event in parser.parse(body):
                if isinstance(event, MultipartSegment):
                    if event.name != FIELD:
                        raise errors.InvalidParameter(f'The form has "{event.name:.50}". {_HINT}')
                    _check_count(len(files) + 1, settings)
                    name = (event.filename or "").encode("latin-1").decode(errors="replace")
                    files.append((name or str(len(files)), []))
                elif event:
                    files[-1][1].append(event)
    except MultipartError as error:
        raise errors.MalformedBody(f"The multipart form is damaged: {error}. {_HINT}") from None
    if not files:
        raise errors.MalformedBody(f"The form is empty. {_HINT}")
    return [_file_item(name, b"".join(pieces), settings) for name, pieces in files]


def _file_item(name: str, data: bytes, settings: Settings) -> SentPatch:
    """A file that the scorer will reject from its header costs no pixels."""
    try:
        size = image_size(data)
    except ImageError:
        return SentPatch(name, data, 0)
    return SentPatch(name, data, math.prod(size) if max(size) <= settings.max_side else 0)


def _read_npy(data: bytes) -> NDArray[np.uint8]:
    """A view of the body. `np.load` would allocate whatever the header claims before reading."""
    file = io.BytesIO(data)
    try:
        shape, is_fortran, dtype = retry_npy(lambda: npy_header(file))
    except Exception:  # noqa: BLE001 - The header is a Python literal, with many ways to be wrong.
        raise errors.MalformedBody("The .npy header is damaged. Use numpy.save.") from None
    if dtype != np.uint8:
        raise errors.UnreadableImage(
            f"The array is {dtype.name}, whose scale would be a guess. Send uint8, from 0 to 255."
        )
    stacked = (1, *shape) if len(shape) == 3 else shape
    return stack_of(memoryview(data)[file.tell() :], stacked, "F" if is_fortran else "C")


def stack_of(data: bytes | memoryview, shape: Sequence[int], order: Any = "C") -> NDArray[np.uint8]:
    """View bytes as N×H×W×3 pixels."""
    if len(shape) != 4 or shape[-1] != 3 or min(shape) < 1:
        raise errors.UnreadableImage(f"The shape is {shape}. Send patches × height × width × 3.")
    if len(data) != math.prod(shape):
        raise errors.MalformedBody(f"The shape is {shape}, but there are {len(data)} values.")
    return np.frombuffer(data, np.uint8).reshape(tuple(map(int, shape)), order=order)


def _check_count(count: int, settings: Settings) -> None:
    if count > settings.max_request_patches:
        raise errors.TooManyPatches(
            f"The request has over {settings.max_request_patches} patches. Send fewer at a time."
        )


def _check_side(size: tuple[int, int], settings: Settings) -> None:
    if max(size) > settings.max_side:
        raise errors.TooManyPixels(
            f"The image is {size[0]}×{size[1]} pixels, over the limit of {settings.max_side} "
            f"a side. {USE_SLIDE_SCORING}."
        )
