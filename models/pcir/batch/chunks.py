"""The unit of work: consecutive rows, under a name that changes when they or their images do."""

import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from pcir.data import Dataset, Row
from pcir.data.urls import Url
from pcir.errors import ImageError
from pcir.imaging.decode import ImageSource, read_image
from pcir.parallel import batched, map_ahead
from pcir.storage import inputs_key

# Fixed, so that a patch has the same neighbours in its batch however a run is broken up.
CHUNK_ROWS = 256
REMOTE_THREADS = 16

_FACTS = attrgetter(
    "path", "site", "slide", "patient", "mpp"
)  # All that an entry takes from a row.


@dataclass(frozen=True)
class Chunk:
    """Rows that are scored and saved together. `fingerprints` has one for each row's image."""

    name: str
    rows: Sequence[Row]
    fingerprints: Sequence[str]


def chunks(dataset: Dataset) -> Iterator[Chunk]:
    """Cut a dataset into chunks, whose names are the same while their rows and images are."""
    for number, rows in enumerate(batched(dataset, CHUNK_ROWS)):
        images = [row.image for row in rows]
        fingerprints = list(
            map_ahead(fingerprint, images, REMOTE_THREADS)
            if is_remote(rows)
            else map(fingerprint, images)
        )
        key = inputs_key({"rows": list(map(_FACTS, rows)), "images": fingerprints})
        yield Chunk(f"{number:07d}-{key}", rows, fingerprints)


def fingerprint(image: ImageSource) -> str:
    """Return text that changes when the image does.

    An image in a container should have a method `fingerprint`. Without one it is read and hashed.
    """
    if isinstance(image, str | os.PathLike):
        try:
            found = os.stat(image)  # noqa: PTH116 - A Path costs more than the call.
        except (OSError, ValueError):
            return "absent"
        if stat.S_ISDIR(found.st_mode):  # Its times move with whatever is written in it.
            return "a folder"
        # `cp -p` and archives set the modification time back, but nothing sets the change time.
        return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    if isinstance(image, bytes):
        return hashlib.sha256(image).hexdigest()
    if hasattr(image, "fingerprint"):
        return str(image.fingerprint())
    try:
        pixels = read_image(image)
    except ImageError as error:
        return str(error)
    return f"{pixels.shape} {hashlib.sha256(pixels.tobytes()).hexdigest()}"


def is_remote(rows: Sequence[Row]) -> bool:
    """Tell whether any of these rows' images is behind a URL."""
    return any(isinstance(row.image, Url) for row in rows)
