"""A server's temporary folders. It holds a lock on each, so the next start can clear dead ones."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_COPIES_VARIABLE = "PCIR_BUNDLE_COPIES"
# A folder with such a name is deleted, so it must be one that no user would choose.
_PREFIX, _SUFFIX = "pcir-server-", ".pcir-scratch"
_MEMORY = Path("/dev/shm")


class Folders(NamedTuple):
    """The folders that one server's workers share, and nobody else.

    Attributes:
        control: Metrics and reload commands. It is in memory where that is possible, because
            writing to a memory-mapped file on a full disk kills the process.
        copies: Copies of bundles, for which a container's /dev/shm may be too small.
    """

    control: Path
    copies: Path

    def environment(self) -> dict[str, str]:
        """Give the variables that lead workers to these folders."""
        return {METRICS_VARIABLE: str(self.control), _COPIES_VARIABLE: str(self.copies)}


@contextmanager
def new_folders() -> Iterator[Folders]:
    """Make a server's folders, after clearing those that killed servers left."""
    with ExitStack() as stack:
        parent = _MEMORY if os.access(_MEMORY, os.W_OK) else Path(tempfile.gettempdir())
        control = copies = stack.enter_context(_locked_folder(parent))
        with suppress(OSError):  # The disk is full, or read-only.
            copies = stack.enter_context(_locked_folder(Path(tempfile.gettempdir())))
        yield Folders(control, copies)


@contextmanager
def worker_folders() -> Iterator[Folders]:
    """Give the folders of this worker's supervisor or, if it has none, new ones."""
    if control := os.environ.get(METRICS_VARIABLE):
        yield Folders(Path(control), Path(os.environ.get(_COPIES_VARIABLE, control)))
    else:
        with new_folders() as folders:
            yield folders


@contextmanager
def _locked_folder(parent: Path) -> Iterator[Path]:
    for folder in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError), _lock(folder):  # Else it is in use, or another user's.
            shutil.rmtree(folder)
    with ExitStack() as stack:
        while True:  # Another server that is starting may clear a folder before it is locked.
            folder = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, parent))
            with suppress(FileNotFoundError, BlockingIOError):
                stack.enter_context(_lock(folder))
                if folder.exists():
                    break
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
