"""Data-parallel training in processes that torchrun starts, for the user or for `--processes`.

Fabric's own launchers run the caller's script again in each process, which a library must not do.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from pcir.errors import InputError, PcirError
from pcir.progress import console
from pcir_training.options import MIN_SHARE, Options

T = TypeVar("T")

TIMEOUT = timedelta(minutes=30)

_PACKAGES = ("pcir", "pcir_training")
_WORKER = f"from {__name__} import run_worker; run_worker()"


@dataclass(frozen=True)
class World:
    """This process's place among those that train together."""

    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the process that logs and writes."""
        return self.rank == 0

    def gather(self, rows: Tensor) -> Tensor:
        """Concatenate every process's rows. Gradients flow back to this process's own."""
        if self.size == 1:
            return rows
        rows = rows.contiguous()
        parts = [torch.empty_like(rows) for _ in range(self.size)]
        distributed.all_gather(parts, rows.detach())
        parts[self.rank] = rows
        return torch.cat(parts)

    def broadcast(self, get: Callable[[], T]) -> T:
        """Call `get` on rank zero and return its value everywhere, so no disk need be shared."""
        box: list[Any] = [get() if self.is_rank_zero else None]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        value: T = box[0]
        return value


SINGLE_PROCESS = World()

Work = Callable[[Options, World], T]


def launched_world() -> World:
    """Return what torchrun says of this process, if it started it."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return SINGLE_PROCESS
    return World(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def count_processes(options: Options, device: torch.device) -> int:
    """Return how many processes will train, if the batch and the GPUs can be shared among them."""
    launched, here = launched_world().size, options.processes
    if launched > 1:
        if here not in (1, launched):
            raise InputError(f"--processes is {here}, but torchrun started {launched}. Omit it.")
        here = int(os.environ["LOCAL_RANK"]) + 1
    count = max(launched, here)
    if options.batch_size % count or options.batch_size < MIN_SHARE * count:
        raise InputError(
            f"--batch-size is {options.batch_size}, and is shared between {count} processes. Use a "
            f"multiple of {count} that is at least {MIN_SHARE * count}."
        )
    if device.type == "cuda" and (needed := (device.index or 0) + here) > torch.cuda.device_count():
        raise InputError(
            f"{here} processes from {device} on need {needed} CUDA devices, but torch finds "
            f"{torch.cuda.device_count()}."
        )
    return count


def silence() -> None:
    """Turn off this process's progress bars and log, since rank zero reports for all."""
    console.quiet = True
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.ERROR)


def run_distributed(work: Work[T], options: Options, device: torch.device) -> T:
    """Call `work` in each of the run's processes, and return this one's or rank zero's result."""
    if launched_world().size > 1:
        return _join(work, options, device, "env://")
    if options.processes == 1:
        return work(options, SINGLE_PROCESS)
    with tempfile.TemporaryDirectory(prefix="pcir-torchrun-") as name:
        folder = Path(name)  # Only this user can write there, so its pickles are our own.
        level = logging.getLogger(__name__).getEffectiveLevel()
        (folder / "job").write_bytes(pickle.dumps((work, options, device, level)))
        report = _torchrun(folder, options.processes)
        if errors := sorted(folder.glob("error-*"), key=lambda file: file.stat().st_mtime_ns):
            raise pickle.loads(errors[0].read_bytes())
        if not (folder / "result").exists():
            cause = report.rpartition("Root Cause")[2][-2000:].strip("= \n")
            raise PcirError(f"A training process died, perhaps for lack of memory. Cause {cause}")
        result: T = pickle.loads((folder / "result").read_bytes())
        return result


def run_worker() -> None:
    """Do the job in the folder that `run_distributed` prepared, and leave its outcome there."""
    folder, world = Path(sys.argv[1]), launched_world()
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    work, options, device, level = pickle.loads((folder / "job").read_bytes())
    console.file = sys.stdout  # The caller's standard error. Ours is torchrun's report.
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("pcir_training").setLevel(level)
    if not world.is_rank_zero:
        silence()
    try:
        result = _join(work, options, device, (folder / "group").as_uri())
    except Exception as error:
        told = PcirError(f"Training process {world.rank} failed: {error!r}")
        outcome = error if isinstance(error, PcirError) else told
        # A process whose peer has died only sees a closed connection. torchrun knows the cause.
        if not any(word in str(error) for word in ("by peer", "NCCL")):
            (folder / f"error-{world.rank}").write_bytes(pickle.dumps(outcome))
        raise
    if world.is_rank_zero:
        (folder / "result").write_bytes(pickle.dumps(result))


def _torchrun(folder: Path, processes: int) -> str:
    """Run the workers to their end, and return what torchrun said of them."""
    loopback = socket.if_indextoname(1)
    environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | os.environ
    environment |= {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // processes, 1)),
        # With this and the rendezvous in a file, torchrun opens no port to the network.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    command = [
        *(sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        *(f"--rdzv-endpoint={folder / 'rendezvous'}", f"--log-dir={folder}"),
        *("--no-python", sys.executable, "-P", "-c", _WORKER, str(folder)),
    ]
    with (
        (folder / "report").open("wb") as report,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=2, stderr=report, env=environment
        ) as torchrun,
    ):
        torchrun.wait()
    return (folder / "report").read_text(errors="replace")


def _exit_with_caller() -> None:
    os.read(0, 1)  # Returns when the caller's end of the pipe closes, however it died.
    os._exit(1)


def _join(work: Work[T], options: Options, device: torch.device, rendezvous: str) -> T:
    world = launched_world()
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, rendezvous, TIMEOUT, world.size, world.rank)
    try:
        return work(options.model_copy(update={"device": str(device)}), world)
    finally:
        distributed.destroy_process_group()
