"""The one place where a file of DATA is opened, and the one where a path becomes an image."""

import os
import unicodedata
from typing import BinaryIO

from pcir.data.urls import Location, Url, is_url, locate
from pcir.errors import InputError
from pcir.imaging.decode import ImageSource


def open_file(path: Location) -> BinaryIO:
    """Open a file to read its bytes, or say why it cannot be."""
    try:
        return path.open("rb")
    except OSError as error:
        cause = error.strerror or "there is no such file"
        raise InputError(f"{path} cannot be read: {cause}.") from error


def image_in(folder: Location, path: str) -> ImageSource:
    """The image at a URL, or at a path that is absolute or relative to an absolute folder."""
    if is_url(path):
        return locate(path)
    if isinstance(folder, Url):
        return path if path.startswith("/") else folder / path.replace("\\", "/")
    location = os.path.join(folder, path)  # noqa: PTH118 - A Path costs more than the rest of a row.
    if path.isascii() and "\\" not in path:
        return location
    # Windows writes backslashes, and macOS may spell an accent differently from the manifest.
    portable = path.replace("\\", "/")
    spellings = [
        portable,
        *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD")),
        path,
    ]
    locations = [os.path.join(folder, spelling) for spelling in spellings]  # noqa: PTH118
    return next(filter(os.path.exists, locations), locations[0])
