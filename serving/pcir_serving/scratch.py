"""The temporary folder that one server's workers share, with the files that hold their metrics."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from pcir.storage import Busy, writer_lock

VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # `bentoml serve` sets it too.
# A folder with such a name is deleted, so it must be one that no user would choose.
_PREFIX, _SUFFIX = "pcir-workers-", ".pcir-scratch"
_METRIC_BYTES = {"counter": 2**20, "histogram": 2**20, "gauge_livesum": 2**16}  # For 400 sites.


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Give the supervisor's folder. With none, make one, and clear what killed servers left."""
    if given := os.environ.get(VARIABLE):
        yield Path(given)
        return
    parent = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())
    for stale in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError, Busy), writer_lock(stale / "in-use", wait=False):
            shutil.rmtree(stale)
    made = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with writer_lock(made / "in-use"):  # It gets its suffix only once it is locked.
        folder = made.rename(f"{made}{_SUFFIX}")
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def reserve_metrics() -> None:
    """Claim this worker's blocks, before the first metric is defined.

    The files are sparse and memory-mapped, and filling a hole on a full disk kills the process.
    """
    if sys.platform != "linux" or not os.environ.get(VARIABLE, "").endswith(_SUFFIX):
        return  # Another program's folder is left as it is.
    with suppress(OSError):
        forget_dead_gauges(folder := Path(os.environ[VARIABLE]))
        for file in _of_dead_workers(folder, "*.db"):
            with file.open("r+b") as dead:  # It begins with the number of bytes in use.
                dead.truncate(int.from_bytes(dead.read(4), sys.byteorder))
        for kind, size in _METRIC_BYTES.items():
            with (folder / f"{kind}_{os.getpid()}.db").open("ab") as ours:
                os.posix_fallocate(ours.fileno(), 0, size)


def forget_dead_gauges(folder: Path) -> None:
    """Delete the gauges of workers that have died, which would otherwise count for ever."""
    for file in _of_dead_workers(folder, "gauge_live*.db"):
        file.unlink(missing_ok=True)


def is_running(pid: int) -> bool:
    """Tell whether a process is alive."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _of_dead_workers(folder: Path, pattern: str) -> list[Path]:
    return [f for f in folder.glob(pattern) if not is_running(int(f.stem.rpartition("_")[2]))]
