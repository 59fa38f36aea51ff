"""Chunks scored by Ray Data actors. Ray places them, and tries again when one dies."""

import logging
import os
import pickle
import sys
import tempfile
import warnings
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pcir
from pcir.batch.chunks import Chunk
from pcir.batch.scoring import score_chunks
from pcir.bundle import INDEX
from pcir.errors import InputError, PcirError, require
from pcir.provenance import library_versions
from pcir.runtimes import check_name
from pcir.scorer import Scorer

_CLUSTER_CONFIG = "ray_bootstrap_config.yaml"
_ATTEMPTS = 5  # Ray's default has no limit, and a chunk that kills its worker would never end.


@dataclass(frozen=True)
class _Model:
    """The bundle travels to the workers, which then need no copy and cannot have a stale one."""

    files: Mapping[str, bytes]
    runtime: str
    false_alarm_rate: float
    pcir_version: str


class _Worker:
    def __init__(self, model: Any, heatmaps: bool) -> None:
        self._model = model
        self._heatmaps = heatmaps
        self._folder = tempfile.TemporaryDirectory(prefix="pcir-bundle-")

    @cached_property
    def _scorer(self) -> Scorer:
        import ray

        model: _Model = ray.get(self._model)
        if model.pcir_version != pcir.__version__:
            raise PcirError(
                f"It has pcir {pcir.__version__}, and this command is {model.pcir_version}. "
                "Install the same version on every node."
            )
        folder = Path(self._folder.name)
        for name, data in model.files.items():
            (folder / name).write_bytes(data)
        rate = model.false_alarm_rate
        return pcir.load(folder, runtime=model.runtime, false_alarm_rate=rate, threads=1)

    def __call__(self, row: Mapping[str, bytes]) -> dict[str, str | bytes]:
        chunk = pickle.loads(zlib.decompress(row["chunk"]))
        try:
            scorer = self._scorer
            [(name, part)] = score_chunks(
                scorer, [chunk], heatmaps=self._heatmaps, assess=scorer.assess, lanes=1
            )
        except PcirError as error:  # Raised, its message would be buried in Ray's tracebacks.
            return {"name": "", "part": b"", "error": str(error)}
        return {"name": name, "part": part, "error": ""}


@dataclass(frozen=True)
class RayCluster:
    """One actor for each CPU, or for each GPU. `connect` makes one."""

    runtime: str

    def score(
        self, scorer: Scorer, chunks: Iterable[Chunk], *, heatmaps: bool
    ) -> Generator[tuple[str, bytes]]:
        import ray

        items = [{"chunk": zlib.compress(pickle.dumps(chunk), 1)} for chunk in chunks]
        if not items:
            return
        bundle = scorer.bundle
        files = {name: bundle.read(name) for name in bundle.metadata.files}
        files[INDEX] = bundle.metadata.model_dump_json().encode()
        model = _Model(files, self.runtime, scorer.false_alarm_rate, pcir.__version__)
        # `max_task_retries` is such an argument, and has no named parameter yet.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        parts = ray.data.from_items(items, override_num_blocks=len(items)).map(
            _Worker,
            fn_constructor_args=(ray.put(model), heatmaps),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=len(items)),
            num_cpus=1,
            num_gpus=0 if self.runtime == "cpu" else 1,
            max_task_retries=_ATTEMPTS - 1,
        )
        try:
            for row in parts.iter_rows():
                if row["error"]:
                    raise PcirError(f"A Ray worker failed. {row['error']}")
                yield row["name"], row["part"]
        except ray.exceptions.RayError as error:
            raise PcirError(
                f"Ray gave up: {error}\nWhat is scored so far is kept. The same command resumes."
            ) from error


@contextmanager
def connect(address: str, runtime: str) -> Iterator[RayCluster]:
    """Join the cluster at `address`, or with "local" start one that stays on this machine."""
    check_name(runtime)
    require("ray", extra="ray", purpose="--ray")
    if address.startswith("ray://") or not address:
        raise InputError(
            f'--ray "{address}": Ray Data needs a driver on the cluster. Run this on a node, or '
            "through `ray job submit`, with --ray auto or --ray HOST:PORT."
        )
    is_local = address == "local"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if is_local:
        # Otherwise Ray trades 127.0.0.1 for a routable address, and listens there.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        if "ray" in sys.modules and sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise PcirError("Ray was imported before it could be told to stay on this machine.")
    import ray
    import ray.data

    with ExitStack() as stack:
        home = Path.home()
        if is_local:
            home = _quiet_home(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(ray.shutdown)
        try:
            with _home_at(home):
                ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise PcirError(f"--ray {address}: {error}") from error
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield RayCluster(_choose(runtime, has_gpu="GPU" in ray.cluster_resources()))


def _choose(runtime: str, *, has_gpu: bool) -> str:
    """One runtime for all the workers, so that a score does not depend on which took it."""
    if runtime == "auto":
        return "cuda" if has_gpu and "onnxruntime-gpu" in library_versions() else "cpu"
    if runtime != "cpu" and not has_gpu:
        raise InputError(
            f"--runtime {runtime}: the Ray cluster has no GPU. Add a node with one, or use cpu."
        )
    return runtime


def _quiet_home(folder: Path) -> Path:
    """A home folder in which Ray asks no cloud's metadata service where it is running.

    It does so even with usage statistics off, unless it finds a cluster's configuration there.
    The rest is linked to the real one, for the workers' credentials and packages.
    """
    (folder / _CLUSTER_CONFIG).write_text("{}")
    for entry in Path.home().glob("*"):
        if entry.name not in (_CLUSTER_CONFIG, ".ray"):
            (folder / entry.name).symlink_to(entry)
    return folder


@contextmanager
def _home_at(folder: Path) -> Iterator[None]:
    real = str(Path.home())
    os.environ["HOME"] = str(folder)
    try:
        yield
    finally:
        os.environ["HOME"] = real
