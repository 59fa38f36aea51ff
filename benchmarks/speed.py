"""pcir's speed against anomalib's STFPM behind a plain BentoML service, in one run.

    python benchmarks/speed.py DATA WORK [--parts graphs rest shares help] [--models peer default]

DATA is a folder with train.csv and valid.csv, of 96×96 JPEG patches. WORK keeps the trained models
for the next run. Give it an idle machine. Linux only.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import load
import numpy as np
import uvloop
from contenders import Contenders, run_pcir, write_manifest
from numpy.typing import NDArray
from peer.graph import Graph, planes_of
from peer.launch import running_peer, setups

import pcir
from pcir.evaluation.metrics import auroc
from pcir.imaging.decode import read_image
from pcir.parallel import available_cores
from pcir_cli.local_server import Server, running_server

MODELS = ("peer", "stfpm", "default", "int8")
PARTS = ("graphs", "rest", "shares", "help")
BATCH, PATCHES = 16, 1024

Rates = dict[tuple[str, str], float]  # Patches a second, by model and by how it was run.


class Load(NamedTuple):
    name: str
    clients: int
    patches: int
    requests: list[bytes]


def open_graph(folder: Path, threads: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """What makes a model's input of pixels, and what makes scores of that."""
    if folder.name == "peer":
        return planes_of, Graph(folder, threads).run
    runtime = pcir.load(folder, runtime="cpu", threads=threads).runtime
    return np.asarray, lambda batch: runtime.run(batch).score


def bare_rate(
    run: Callable[..., Any], batches: Sequence[Any], callers: int, seconds: float
) -> float:
    started = load.now()

    def keep_running(_: int) -> float:
        done, supply = 0, cycle(batches)
        while load.now() < started + seconds:
            done += len(run(next(supply)))
        return done / (load.now() - started)

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(keep_running, range(callers)))


def graphs(
    folders: Sequence[Path], pixels: NDArray[np.uint8], labels: NDArray[np.bool_], options: Any
) -> Rates:
    """Each graph alone on decoded arrays, in whichever of two ways uses the cores better."""
    cores, ways, aurocs = available_cores(), {}, {}
    for folder in folders:
        for threads, callers in ((cores, 1), (1, cores)):
            convert, run = open_graph(folder, threads)
            batches = [convert(pixels[at : at + BATCH]) for at in range(0, len(pixels), BATCH)]
            run(batches[0])
            timed = batches[: PATCHES // BATCH]
            ways[folder.name, callers] = partial(
                bare_rate, run, timed, callers, options.seconds / 2
            )
        with ThreadPoolExecutor(cores) as pool:
            aurocs[folder.name] = auroc(np.concatenate(list(pool.map(run, batches))), labels)
    rounds = [{way: measure() for way, measure in ways.items()} for _ in range(options.rounds)]
    rates = {way: median(each[way] for each in rounds) for way in ways}
    print(f"\n{'Bare graph':12} AUROC  patches/s: one call on all cores  a call on each core")
    for name, area in aurocs.items():
        print(f"{name:12} {area:.3f} {rates[name, 1]:33,.0f} {rates[name, cores]:20,.0f}")
    return {(name, "bare"): max(rates[name, 1], rates[name, cores]) for name in aurocs}


def start_servers(folders: Sequence[Path], stack: ExitStack) -> dict[str, tuple[Server, float]]:
    """Each with the seconds from its command to all its workers being ready."""
    starts = {}
    for folder in folders:
        if folder.name == "peer":
            starts |= {f"peer {s}": running_peer(folder, s) for s in setups(available_cores())}
        else:
            starts[folder.name] = running_server(folder, "--runtime", "cpu")
    servers = {}
    for name, start in starts.items():
        started = load.now()
        servers[name] = stack.enter_context(start), load.now() - started
    return servers


def rest(folders: Sequence[Path], loads: Sequence[Load], options: Any) -> Rates:
    """The servers take turns within each round, so that a slow minute is slow for all."""
    runs: dict[tuple[str, str], list[list[load.Reply]]] = defaultdict(list)
    with ExitStack() as stack:
        servers, busiest = start_servers(folders, stack), max(each.clients for each in loads)
        for server, _ in servers.values():
            # BentoML fits its batching to the first requests.
            uvloop.run(load.in_turn(server, loads[0].requests, busiest, options.seconds))
        for _ in range(options.rounds):
            for each in loads:
                for name, (server, _) in servers.items():
                    if each.name != ".npy of 64" or not name.startswith("peer"):
                        run = load.in_turn(server, each.requests, each.clients, options.seconds)
                        runs[name, each.name].append(uvloop.run(run))
        print(f"\n{'Server':30} workers  ready s  peak MB a worker")
        for name, (server, seconds) in servers.items():
            print(
                f"{name:30} {len(server.workers()):7} {seconds:8.1f} {load.worker_mb(server):17.0f}"
            )

    rates: Rates = defaultdict(float)
    for each in loads:
        print(f"\n{each.name:30} patches/s (lowest, highest)   p50 ms   p99 ms")
        for name in (name for name, kind in runs if kind == each.name):
            speeds = [each.patches * load.per_second(run) for run in runs[name, each.name]]
            replies = [reply for run in runs[name, each.name] for reply in run]
            print(
                f"{name:30} {median(speeds):9,.0f} ({min(speeds):6,.0f}, {max(speeds):7,.0f}) "
                f"{load.latency_ms(replies, 50):8.1f} {load.latency_ms(replies, 99):8.1f}  "
                f"{load.statuses(replies)}"
            )
            model = name.split()[0]
            for key in ((model, each.name), (model, "best")):
                rates[key] = max(rates[key], median(speeds))
    return rates


def seconds_of(*arguments: object) -> float:
    started = load.now()
    run_pcir(*arguments)
    return load.now() - started


def shares(
    folder: Path,
    loads: Sequence[Load],
    pixels: NDArray[np.uint8],
    contenders: Contenders,
    options: Any,
) -> None:
    """What is left of the bare graph's speed, which is timed just before and after each load.

    `pcir score` is timed from its start to its end, so with imports, loading and writing.
    """
    _, run = open_graph(folder, threads=1)
    batches = np.split(pixels[:PATCHES], PATCHES // BATCH)
    bare = partial(bare_rate, run, batches, available_cores(), options.seconds / 2)

    def report(name: str, measure: Callable[[], float], rounds: int) -> None:
        turns = [(bare(), measure(), bare()) for _ in range(rounds)]
        left = sorted(2 * rate / (before + after) for before, rate, after in turns)
        print(
            f"{folder.name:8} {name:12} {median(rate for _, rate, _ in turns):7,.0f} a second, "
            f"{median(left):.2f} of bare ({left[0]:.2f} to {left[-1]:.2f})"
        )

    def served(each: Load) -> float:
        run = load.in_turn(server, each.requests, each.clients, options.seconds)
        return each.patches * load.per_second(uvloop.run(run))

    with running_server(folder, "--runtime", "cpu") as server:
        for each in loads:
            report(each.name, partial(served, each), options.rounds)
    with tempfile.TemporaryDirectory() as scratch:
        manifest = write_manifest(contenders.valid(), options.rows, Path(scratch, "rows.csv"))
        command = ("score", folder, manifest, "--out", Path(scratch, "out.csv"), "--runtime", "cpu")
        report("pcir score", lambda: options.rows / seconds_of(*command), rounds=1)


def print_ratios(rates: Rates) -> None:
    pairs = [
        (("default", "bare"), ("peer", "bare")),
        (("stfpm", "bare"), ("peer", "bare")),
        (("stfpm", "16 clients"), ("peer", "16 clients")),
        (("default", "16 clients"), ("peer", "16 clients")),
        (("int8", "form of 64"), ("peer", "best")),
    ]
    print()
    for ours, other in pairs:
        if ours in rates and other in rates:
            print(f"{rates[ours] / rates[other]:6.2f}  {', '.join(ours)} / {', '.join(other)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--lone", action="store_true", help="Over REST, only the one client.")
    parser.add_argument("--seconds", type=float, default=2, help="Of each load in each round.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=20_000, help="For `pcir score`.")
    options = parser.parse_args()

    contenders = Contenders(options.data, options.work)
    folders = [contenders.model(name) for name in options.models]
    rows = contenders.valid()
    files = [Path(row.image) for row in rows[:PATCHES]]
    pixels = np.stack([read_image(row.image) for row in rows])
    print(f"{available_cores()} cores; medians of {options.rounds} rounds.")

    rates: Rates = {}
    if "graphs" in options.parts:
        rates |= graphs(folders, pixels, np.array([row.label for row in rows]), options)
    singles = load.forms(files, 1)
    loads = [
        Load("1 client", 1, 1, singles),
        Load("16 clients", 16, 1, singles),
        Load("form of 64", 4, 64, load.forms(files, 64)),
        Load(".npy of 64", 4, 64, load.arrays(pixels[:PATCHES], 64)),
    ]
    if "rest" in options.parts:
        rates |= rest(folders, loads[:1] if options.lone else loads, options)
    if "shares" in options.parts:
        for folder in (folder for folder in folders if folder.name in ("default", "int8")):
            shares(folder, loads[2:], pixels, contenders, options)
    if "help" in options.parts:
        print(f"\npcir --help: {median(seconds_of('--help') for _ in range(5)):.2f} s")
    print_ratios(rates)


if __name__ == "__main__":
    main()
