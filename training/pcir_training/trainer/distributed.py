"""Data-parallel training, in processes that `--processes` or the user's torchrun starts.

Outside a process group, each function here acts as if this process were its only member.
"""

import logging
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import as_completed
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from joblib.externals.loky import ProcessPoolExecutor
from torch import Tensor, distributed

from pcir.errors import InputError, PcirError
from pcir.progress import console
from pcir_training.options import MIN_SHARE, Options

T = TypeVar("T")

TIMEOUT = timedelta(minutes=30)


def rank_and_size() -> tuple[int, int]:
    """Return this process's rank, and the size of the group that it is in or was started for."""
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def is_rank_zero() -> bool:
    """Return whether this is the process that logs and writes."""
    return rank_and_size()[0] == 0


def gather(rows: Tensor) -> Tensor:
    """Concatenate every process's rows. Gradients flow back to this process's own."""
    rank, size = rank_and_size()
    if size == 1:
        return rows
    rows = rows.contiguous()
    parts = [torch.empty_like(rows) for _ in range(size)]
    distributed.all_gather(parts, rows.detach())
    parts[rank] = rows
    return torch.cat(parts)


def broadcast(get: Callable[[], T]) -> T:
    """Call `get` on rank zero and return its value everywhere, so no disk need be shared."""
    box: list[Any] = [get() if is_rank_zero() else None]
    if rank_and_size()[1] > 1:
        distributed.broadcast_object_list(box)
    value: T = box[0]
    return value


def count_processes(options: Options, device: torch.device) -> int:
    """Return how many processes will train, if the batch and the GPUs can be shared among them."""
    launched, here = rank_and_size()[1], options.processes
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
    for package in ("pcir", "pcir_training"):
        logging.getLogger(package).setLevel(logging.ERROR)


def run_in_processes(work: Callable[[Options], T], options: Options, device: torch.device) -> T:
    """Call `work` in each of the run's processes, and return this one's or rank zero's result."""
    if rank_and_size()[1] > 1:
        return _join(work, options, device, "env://")
    if (size := options.processes) == 1:
        return work(options)
    # With these and a rendezvous in a file, no port is open to the network.
    loopback = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], socket.if_indextoname(1))
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // size, 1))}
    level = logging.getLogger(__name__).getEffectiveLevel()
    # Fabric's and torch's launchers run the caller's script again in each process. loky does not.
    pool = ProcessPoolExecutor(size, env=loopback | threads)
    with tempfile.TemporaryDirectory(prefix="pcir-group-") as folder:
        job = (work, options, device, Path(folder, "rendezvous").as_uri())
        try:
            futures = [pool.submit(_worker, rank, level, *job) for rank in range(size)]
            for future in as_completed(futures):
                future.result()
        except RuntimeError as error:  # A broken pool, or a connection that a dead peer closed.
            raise PcirError(f"A training process failed, or ran out of memory: {error}") from error
        finally:
            pool.shutdown(kill_workers=True)
    result: T = futures[0].result()
    return result


def _worker(rank: int, level: int, work: Callable[[Options], T], options: Options, *how: Any) -> T:
    threading.Thread(target=_exit_with_caller, args=[os.getppid()], daemon=True).start()
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(options.processes)}
    os.environ.update(place, MASTER_ADDR="127.0.0.1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pcir_training").setLevel(level)
    if rank:
        silence()
    return _join(work, options, *how)


def _exit_with_caller(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(0.1)
    os._exit(1)


def _join(work: Callable[[Options], T], options: Options, device: torch.device, url: str) -> T:
    rank, size = rank_and_size()
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, url, TIMEOUT, size, rank)
    # If this fails the group stays open, so that the cause is heard before a peer's complaint.
    result = work(options.model_copy(update={"device": str(device)}))
    distributed.destroy_process_group()
    return result
