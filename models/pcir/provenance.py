"""What wrote a stored file: the versions of the libraries, and of the file's own format."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from pcir.errors import InputError

# The libraries on which a score can depend.
SCORING = ("pcir", "numpy", "pillow", "onnxruntime", "onnxruntime-gpu", "torch-tensorrt")


def library_versions(libraries: tuple[str, ...] = SCORING) -> dict[str, str]:
    """Return the version of each of these distributions that is installed."""
    found = {}
    for library in libraries:
        with suppress(PackageNotFoundError):
            found[library] = version(library)
    return found


def check_format_version(
    item: object, found: object, supported: int, error: type[Exception] = InputError
) -> None:
    """Refuse `item` if a newer pcir wrote it. A version that is no number is left to the reader."""
    if isinstance(found, int) and found > supported:
        raise error(
            f"{item} has format {found}, and this pcir reads up to {supported}. Upgrade pcir."
        )
