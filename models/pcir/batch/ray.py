"""Scoring on Ray Data actors. Ray places the work, which is tried again if a worker dies."""

import logging
import os
import pickle
import sys
import tempfile
import warnings
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from pcir.bundle import INDEX, open_bundle
from pcir.errors import InputError, PcirError, require
from pcir.provenance import library_versions
from pcir.runtimes import check_name, open_runtime
from pcir.scorer import Scorer

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_CLUSTER_CONFIG = "ray_bootstrap_config.yaml"
_RETRIES = 3  # Ray's default has no limit, and an item that kills its worker would never end.


class _Worker:
    """The bundle travels to the workers, which then need no copy and cannot have a stale one."""

    def __init__(self, model: Any, function: Callable[[Scorer, Any], Any]) -> None:
        self._model, self._function = model, function
        self._folder = tempfile.TemporaryDirectory(prefix="pcir-bundle-")

    @cached_property
    def _scorer(self) -> Scorer:
        import ray

        files, runtime, wanted = ray.get(self._model)
        if wanted != version("pcir"):
            raise PcirError(
                f"It has pcir {version('pcir')}, and this command is {wanted}. "
                "Install the same version on every node."
            )
        if runtime == "cpu":  # An actor has one core, but `available_cores` would see its node's.
            os.environ["LOKY_MAX_CPU_COUNT"] = "1"
        for name, data in files.items():
            Path(self._folder.name, name).write_bytes(data)
        bundle = open_bundle(self._folder.name)
        return Scorer(bundle, open_runtime(bundle, runtime, threads=1))

    def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
        try:
            answer = self._function(self._scorer, pickle.loads(zlib.decompress(row["item"])))
        except PcirError as error:  # Raised, its message would be buried in Ray's tracebacks.
            answer = PcirError(f"A Ray worker failed. {error}")
        return {"number": row["number"], "answer": pickle.dumps(answer)}


@dataclass(frozen=True)
class RayCluster:
    """One actor for each CPU, or for each GPU. `connect` makes one."""

    runtime: str

    def map(
        self, scorer: Scorer, function: Callable[[Scorer, Item], Answer], items: Iterable[Item]
    ) -> Generator[Answer]:
        """Yield `function(a worker's copy of scorer, item)` for each item, in any order."""
        import ray

        waiting = {n: zlib.compress(pickle.dumps(item), 1) for n, item in enumerate(items)}
        bundle = scorer.bundle  # Its index has the false-positive rate in force.
        files = {name: bundle.read(name) for name in bundle.metadata.files}
        files[INDEX] = bundle.metadata.model_dump_json().encode()
        model, failures = ray.put((files, self.runtime, version("pcir"))), 0
        # `max_task_retries` is such an argument, and has no named parameter yet.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        while waiting:
            rows = [{"number": number, "item": item} for number, item in waiting.items()]
            answers = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
                _Worker,
                fn_constructor_args=(model, function),
                compute=ray.data.ActorPoolStrategy(min_size=1, max_size=len(rows)),
                num_cpus=1,
                num_gpus=0 if self.runtime == "cpu" else 1,
                max_task_retries=_RETRIES,
            )
            try:
                for row in answers.iter_rows():
                    if isinstance(answer := pickle.loads(row["answer"]), PcirError):
                        raise answer
                    del waiting[row["number"]]
                    failures = 0
                    yield answer
            except ray.exceptions.RayError as error:
                # Ray spends its retries in seconds, long before it notices that a whole node is
                # gone. So what is left is submitted again, to new actors.
                if (failures := failures + 1) > _RETRIES:
                    raise PcirError(
                        f"Ray gave up: {error}\nWhat is scored is kept. The same command resumes."
                    ) from error
                log.warning("A Ray worker was lost. Its work is given to the others.")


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
    with ExitStack() as stack:
        home = stack.enter_context(_off_the_network()) if is_local else Path.home()
        import ray
        import ray.data

        stack.callback(ray.shutdown)
        real_home, os.environ["HOME"] = str(Path.home()), str(home)
        try:
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise PcirError(f"--ray {address}: {error}") from error
        finally:
            os.environ["HOME"] = real_home
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # `map` reports its errors.
        has_gpu = "GPU" in ray.cluster_resources()
        yield RayCluster(choose_runtime(runtime, has_gpu=has_gpu, can_grow=not is_local))


def choose_runtime(runtime: str, *, has_gpu: bool, can_grow: bool) -> str:
    """Choose one runtime for all workers, so that a score does not depend on which took it."""
    if runtime == "auto":
        return "cuda" if has_gpu and "onnxruntime-gpu" in library_versions() else "cpu"
    if runtime != "cpu" and not has_gpu:
        if not can_grow:
            raise InputError(f"--runtime {runtime}: Ray finds no GPU on this machine. Use cpu.")
        # The waiting actor is what makes an autoscaler add a node.
        log.warning(
            "The Ray cluster has no GPU yet, so this run waits for one to join. If the cluster "
            "does not add GPU workers on demand, stop the run and use --runtime cpu."
        )
    return runtime


@contextmanager
def _off_the_network() -> Iterator[Path]:
    """Keep a local Ray on loopback, and yield the home folder to start it in.

    Ray has no public setting for either of these, so this is the one use of its private switches:
    - It trades 127.0.0.1 for a routable address, unless a variable that it reads on import is 0.
    - It asks cloud metadata services where it is running, even with usage statistics off, unless
      its home has a cluster's configuration. The rest of that home is linked to the real one, for
      the workers' credentials and packages.
    """
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    imported = sys.modules.get("ray")
    if imported and imported._private.ray_constants.ENABLE_RAY_CLUSTER:  # noqa: SLF001 - See above.
        raise PcirError("Ray was imported before it could be told to stay on this machine.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _CLUSTER_CONFIG).write_text("{}")
        for entry in Path.home().glob("*"):
            if entry.name not in (_CLUSTER_CONFIG, ".ray"):
                Path(folder, entry.name).symlink_to(entry)
        yield Path(folder)
