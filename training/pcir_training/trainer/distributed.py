"""Several processes on one run: started here for one machine, or by torchrun for several.

Lightning's own launchers run the caller's script again in each process, which a library must not
do. Here the caller is the leader, and hands its followers the work alone.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from pcir.errors import InputError, PcirError
from pcir.progress import console
from pcir_training.options import Options

T = TypeVar("T")

MIN_SHARE = 4  # Patches of a batch in each process: two from each site.
TIMEOUT = timedelta(minutes=30)

_FOLLOWER = "from pcir_training.trainer.distributed import follow; follow()"


@dataclass(frozen=True)
class World:
    """This process's place among those that train together."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, rows: Tensor) -> Tensor:
        """Every process's rows. Gradients flow back to this process's own."""
        if self.size == 1:
            return rows
        rows = rows.contiguous()
        parts = [torch.empty_like(rows) for _ in range(self.size)]
        distributed.all_gather(parts, rows.detach())
        parts[self.rank] = rows
        return torch.cat(parts)

    def from_leader(self, get: Callable[[], T]) -> T:
        """Only the leader calls `get`, so machines need share no disk."""
        box: list[Any] = [get() if self.leads else None]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        value: T = box[0]
        return value


ALONE = World()

Work = Callable[[Options, World], T]


def launched_world() -> World:
    """What torchrun says of this process, if it started it."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return ALONE
    return World(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def count_processes(options: Options, device: torch.device) -> int:
    """How many will train, having checked that the batch and the devices go round."""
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


def keep_quiet() -> None:
    """The leader speaks for all."""
    console.quiet = True
    for package in ("pcir", "pcir_training"):
        logging.getLogger(package).setLevel(logging.ERROR)


def run_together(work: Work[T], options: Options, device: torch.device) -> T:
    """Call `work` in every process, each with its own device, and return this one's result."""
    if (world := launched_world()).size > 1:
        return _join(work, options, device, world, "env://", int(os.environ["LOCAL_RANK"]))
    if options.processes == 1:
        return work(options, ALONE)
    with tempfile.TemporaryDirectory() as scratch, _on_loopback(), ExitStack() as stack:
        meeting = Path(scratch, "meeting").as_uri()  # A file, so that no port is opened for it.
        logs = [Path(scratch, f"{rank}.log") for rank in range(1, options.processes)]
        followers = [stack.enter_context(_follower(log, options.processes)) for log in logs]
        try:
            for rank, follower in enumerate(followers, start=1):
                world = World(rank, options.processes)
                _hand_over(follower, (work, options, device, world, meeting, rank))
            return _join(work, options, device, World(0, options.processes), meeting, 0)
        except (RuntimeError, BrokenPipeError) as error:
            # Whoever fails first breaks the others' connections, so every account is given.
            accounts = [f"0: {error}", *map(_last_words, followers, logs)]
            raise PcirError("A training process failed.\n" + "\n".join(accounts)) from error


def follow() -> None:
    """The whole life of a follower."""
    keep_quiet()
    job = pickle.load(sys.stdin.buffer)  # From the leader, through a private pipe.
    os.write(1, b"\n")
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_leader, daemon=True).start()
    _join(*job)


def _join(
    work: Work[T], options: Options, device: torch.device, world: World, meeting: str, offset: int
) -> T:
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + offset)
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, meeting, TIMEOUT, world.size, world.rank)
    try:
        return work(options.model_copy(update={"device": str(device)}), world)
    finally:
        distributed.destroy_process_group()


@contextmanager
def _on_loopback() -> Iterator[None]:
    unset = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys()
    os.environ.update(dict.fromkeys(unset, socket.if_indextoname(1)))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


@contextmanager
def _follower(log: Path, processes: int) -> Iterator[subprocess.Popen[bytes]]:
    threads = max(torch.get_num_threads() // processes, 1)
    added = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": str(threads)}
    with log.open("wb") as errors:
        follower = subprocess.Popen(
            [sys.executable, "-P", "-c", _FOLLOWER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=os.environ | added,
        )
    try:
        yield follower
    finally:
        follower.kill()
        with suppress(BrokenPipeError), follower:  # Closes the pipes, and waits.
            pass


def _hand_over(follower: subprocess.Popen[bytes], job: tuple[Any, ...]) -> None:
    """Waits for an answer, since the leader would wait long for a follower that never joins."""
    assert follower.stdin
    assert follower.stdout
    pickle.dump(job, follower.stdin)
    follower.stdin.flush()
    if not follower.stdout.read(1):
        raise BrokenPipeError


def _exit_with_leader() -> None:
    os.read(0, 1)  # Returns when the leader's end of the pipe closes, however it died.
    os._exit(1)


def _last_words(follower: subprocess.Popen[bytes], log: Path) -> str:
    with suppress(subprocess.TimeoutExpired):
        if (status := follower.wait(timeout=10)) < 0:
            return f"{log.stem}: killed by signal {-status}, perhaps for lack of memory"
    return f"{log.stem}: " + log.read_text(errors="replace").strip().rpartition("\n")[2]
