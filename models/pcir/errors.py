"""The errors that pcir raises on purpose. Each message names the item, the cause and the fix."""

from importlib.util import find_spec


class PcirError(Exception):
    """A failure that its message explains, so that no traceback is needed."""

    exit_status = 1


class InputError(PcirError, ValueError):
    """A file, option or value that the caller gave cannot be used."""

    exit_status = 2


class ImageError(InputError):
    """One image cannot be read. The message is the cause; whoever knows its name adds that."""


class BundleError(InputError):
    """A bundle is missing, damaged, or newer than this version of pcir."""


def require(module: str, *, extra: str, purpose: str) -> None:
    """Stop with the install command unless `module`, which `extra` brings, is installed."""
    if find_spec(module) is None:
        raise PcirError(
            f'{purpose} needs the "{extra}" extra. In a clone of pcir, run: '
            f'pip install ".[{extra}]" (or: pip install "pcir[{extra}] @ git+URL")'
        )
