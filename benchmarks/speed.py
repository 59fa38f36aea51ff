"""pcir's speed against anomalib's STFPM behind a plain BentoML service, in one run.

    python benchmarks/speed.py DATA WORK [--bundle fast-int8=FOLDER] [--checkout FOLDER]

DATA is a folder with train.csv and valid.csv, of 96×96 JPEG patches. WORK keeps the models that
are trained, for the next run; --bundle gives one that is ready. `free` is a model that costs
nothing, which shows the ceiling of one worker. --checkout adds the server of another checkout,
and ours beside it with the same bundle. Give it an idle machine. Linux only.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import bare
import load
import numpy as np
import uvloop
from contenders import MODELS, Contenders, environment_of, parser_for, run_pcir, write_manifest
from numpy.typing import NDArray
from peer.launch import running_peer, setups

import pcir
from pcir.data import Row, open_data
from pcir.evaluation.metrics import auroc
from pcir.imaging.decode import read_image
from pcir.parallel import available_cores
from pcir_cli.local_server import Server, running_server

PARTS = ("graphs", "rest", "score", "help")
PATCHES = 1024
LONE, SINGLES, FORMS, ARRAYS = "1 client", "16 clients", "form of 64", ".npy of 64"
THEIRS, OURS = "checkout", "this-checkout"

# A rate of ours, the rate that divides it, and the ratio that must hold and that is aimed at.
RATIOS = [
    (("fast-int8", ARRAYS), ("peer", "best"), 14, 25),
    (("fast-int8", FORMS), ("peer", "best"), 10, 20),
    (("fast-int8", SINGLES), ("peer", SINGLES), 3, 5),
    (("fast-int8", "pcir score"), ("fast-int8", "graph or decoding"), 0.5, 0.7),
    (("default", SINGLES), ("peer", SINGLES), 1.7, None),
    (("default", "graph"), ("peer", "graph"), 2, 3),
    (("default", "pcir score"), ("default", "graph or decoding"), None, None),
    (("int8", FORMS), ("peer", "best"), None, None),
    (("stfpm", SINGLES), ("peer", SINGLES), None, None),
    *(((OURS, kind), (THEIRS, kind), 0.9, None) for kind in (LONE, SINGLES, FORMS, ARRAYS)),
]

Rates = dict[tuple[str, str], float]  # Patches a second, by model and by how it was run.


class Load(NamedTuple):
    """Clients that each send a request as soon as their last is answered."""

    name: str
    clients: int
    patches: int
    requests: list[bytes]


def site_aurocs(bundle: Path, rows: Sequence[Row], *, unseen: bool = False) -> list[float]:
    """Measure a bundle's AUROC at each site, or only at those that it has no calibration for."""
    scorer, areas = pcir.load(bundle, runtime="cpu"), []
    seen = scorer.bundle.calibration.sites.keys() if unseen else ()
    for site in sorted({row.site for row in rows}.difference(seen)):
        own = [row for row in rows if row.site == site]
        scores = [result.score for result in scorer.score([row.image for row in own], site)]
        areas.append(auroc(np.array(scores), np.array([row.label for row in own])))
    return areas


def graphs(
    folders: Mapping[str, Path], pixels: NDArray[np.uint8], options: argparse.Namespace
) -> Rates:
    """Time each graph alone on decoded arrays, in whichever way uses the cores better."""
    timers = {
        name: bare.graph_timers(name, folder, pixels, options.seconds / 2)
        for name, folder in folders.items()
        if name != "free"
    }
    rounds = [{n: [time() for time in timers[n]] for n in timers} for _ in range(options.rounds)]
    rates = {name: np.median([each[name] for each in rounds], axis=0) for name in timers}
    print(f"\n{'Bare graph':12} patches/s: one call on all cores  a call on each core")
    for name, (shared, separate) in rates.items():
        print(f"{name:12} {shared:32,.0f} {separate:20,.0f}")
    return {(name, "graph"): max(both) for name, both in rates.items()}


def servers_for(
    folders: Mapping[str, Path], contenders: Contenders, checkout: Path | None
) -> dict[str, AbstractContextManager[Server]]:
    """Name each server that is to run, with what starts it."""
    starts = {}
    for name, folder in folders.items():
        if name == "peer":
            starts |= {f"peer {s}": running_peer(folder, s) for s in setups(available_cores())}
        else:
            workers = ["--workers=1"] if name == "free" else []
            starts[name] = running_server(folder, "--runtime=cpu", *workers)
    if checkout:
        bundle = contenders.model_of(checkout)
        starts[THEIRS] = running_server(bundle, "--runtime=cpu", env=environment_of(checkout))
        starts[OURS] = running_server(bundle, "--runtime=cpu")
    return starts


def rest(
    starts: Mapping[str, AbstractContextManager[Server]],
    loads: Sequence[Load],
    options: argparse.Namespace,
) -> Rates:
    """Load each server. They take turns within a round, so that a slow minute is slow for all."""
    runs: dict[tuple[str, str], list[list[load.Reply]]] = defaultdict(list)
    cpu: dict[tuple[str, str], float] = defaultdict(float)
    servers, ready = {}, {}
    with ExitStack() as stack:
        for name, start in starts.items():
            started = load.now()
            servers[name], ready[name] = stack.enter_context(start), load.now() - started
            # BentoML fits its batching to the first requests.
            busiest = max(each.clients for each in loads)
            uvloop.run(load.in_turn(servers[name], loads[0].requests, busiest, options.seconds))
        for each in [*loads] * options.rounds:
            for name, server in servers.items():
                # The peer takes no arrays, and after a burst its batching holds a lone client back.
                is_unfair = each.name == ARRAYS or (each.name == LONE and not options.lone)
                if not (name.startswith("peer") and is_unfair):
                    cpu[name, each.name] -= load.cpu_seconds(server)
                    run = load.in_turn(server, each.requests, each.clients, options.seconds)
                    runs[name, each.name].append(uvloop.run(run))
                    cpu[name, each.name] += load.cpu_seconds(server)
        print(f"\n{'Server':30} workers  ready s  peak MB a worker")
        for name, server in servers.items():
            workers, peak = len(server.workers()), load.worker_mb(server)
            print(f"{name:30} {workers:7} {ready[name]:8.1f} {peak:17.0f}")

    rates: Rates = defaultdict(float)
    for each in loads:
        print(f"\n{each.name:30} patches/s (lowest, highest)   p50 ms   p99 ms  CPU µs a patch")
        for name in (name for name, kind in runs if kind == each.name):
            speeds = [each.patches * load.per_second(run) for run in runs[name, each.name]]
            replies = [reply for run in runs[name, each.name] for reply in run]
            print(
                f"{name:30} {median(speeds):9,.0f} ({min(speeds):6,.0f}, {max(speeds):7,.0f}) "
                f"{load.latency_ms(replies, 50):8.1f} {load.latency_ms(replies, 99):8.1f} "
                f"{1e6 * cpu[name, each.name] / len(replies) / each.patches:15,.0f}  "
                f"{load.statuses(replies)}"
            )
            model = name.split()[0]
            for key in ((model, each.name), (model, "best")):
                rates[key] = max(rates[key], median(speeds))
    return rates


def seconds_of(*arguments: object) -> float:
    """Time a command from its start to its end."""
    started = load.now()
    run_pcir(*arguments)
    return load.now() - started


def score(
    name: str,
    folder: Path,
    rows: Sequence[Row],
    pixels: NDArray[np.uint8],
    options: argparse.Namespace,
) -> Rates:
    """Time `pcir score`, start included, with the bare speeds taken just before and after it."""
    files = [Path(row.image) for row in rows]
    timers = bare.graph_timers(name, folder, pixels, options.seconds / 2)

    def bare_rates() -> tuple[float, float]:
        return max(time() for time in timers), bare.decoding_rate(files, options.seconds / 2)

    before = bare_rates()
    count = options.rows or min(100_000, round(8 * options.seconds * min(before)))
    with tempfile.TemporaryDirectory() as scratch:
        manifest = write_manifest(rows, count, Path(scratch, "rows.csv"))
        out = Path(scratch, "out.csv")
        rate = count / seconds_of("score", folder, manifest, "--out", out, "--runtime=cpu")
    graph, decoding = np.mean([before, bare_rates()], axis=0)
    print(
        f"\npcir score, {name}, {count:,} files: {rate:,.0f} a second. "
        f"Bare graph {graph:,.0f}, bare decoding {decoding:,.0f}."
    )
    return {(name, "pcir score"): rate, (name, "graph or decoding"): min(graph, decoding)}


def print_summary(rates: Rates, aurocs: Mapping[str, float]) -> None:
    """Print each ratio that was measured, beside its model's AUROC."""
    print(f"\n{'Ratio':>6} {'must':>5} {'target':>6} {'AUROC':>6}")
    for ours, other, must, target in RATIOS:
        if ours in rates and other in rates:
            area = f"{aurocs[ours[0]]:.3f}" if ours[0] in aurocs else ""
            print(
                f"{rates[ours] / rates[other]:6.2f} {must or '':>5} {target or '':>6} {area:>6}  "
                f"{', '.join(ours)} / {', '.join(other)}"
            )
    if ceilings := [
        f"{rates[key]:,.0f} ({key[1]})" for key in rates if key[0] == "free" and key[1] != "best"
    ]:
        print(f"\nOne worker's ceiling, patches a second: {', '.join(ceilings)}")
    if {"default", "fast-int8"} <= aurocs.keys():
        lost = aurocs["default"] - aurocs["fast-int8"]
        print(f"\nAUROC lost by fast-int8 to the default, on DATA: {lost:.3f}")


def print_unseen_labs(labs: Sequence[Sequence[Path]]) -> None:
    """Print the mean AUROC that the fast model loses at sites that neither bundle has seen."""
    default, fast = [], []
    for manifest, default_bundle, fast_bundle in labs:
        rows = list(open_data(manifest))
        default += site_aurocs(default_bundle, rows, unseen=True)
        fast += site_aurocs(fast_bundle, rows, unseen=True)
    print(
        f"AUROC over {len(default)} unseen labs: default {mean(default):.3f}, fast "
        f"{mean(fast):.3f}, lost {mean(default) - mean(fast):.3f} (must 0.03, target 0.01)"
    )


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    default = ["peer", "default", "fast-int8", "free"]
    parser.add_argument("--models", nargs="*", choices=MODELS, default=default)
    parser.add_argument("--checkout", type=Path, help="Another clone, whose server runs too.")
    parser.add_argument(
        "--lab",
        nargs=3,
        type=Path,
        action="append",
        metavar=("MANIFEST", "DEFAULT", "FAST"),
        help="Two bundles trained without one of the manifest's sites. Repeat it for each lab.",
    )
    parser.add_argument("--lone", action="store_true", help="Over REST, only the one client.")
    parser.add_argument("--seconds", type=float, default=2, help="Of each load in each round.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, help="For `pcir score`. Default: 16 s of bare speed.")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    contenders = Contenders(options.data, options.work, dict(options.bundle))
    folders = {name: contenders.model(name) for name in options.models}
    rows = contenders.valid()
    files = [Path(row.image) for row in rows[:PATCHES]]
    pixels = np.stack(list(map(read_image, files)))
    print(f"{available_cores()} cores; medians of {options.rounds} rounds.")

    # The STFPMs are trained just enough to be timed, so their AUROCs would mean nothing.
    trained = {n: folder for n, folder in folders.items() if n not in ("peer", "stfpm", "free")}
    aurocs = {name: mean(site_aurocs(folder, rows)) for name, folder in trained.items()}
    for name, area in aurocs.items():
        print(f"{name}: AUROC {area:.3f} on valid.csv, the mean of its sites")

    rates: Rates = {}
    if "graphs" in options.parts:
        rates |= graphs(folders, pixels, options)
    if "rest" in options.parts:
        singles = load.forms(files, 1)
        loads = [
            Load(LONE, 1, 1, singles),
            Load(SINGLES, 16, 1, singles),
            Load(FORMS, 4, 64, load.forms(files, 64)),
            Load(ARRAYS, 4, 64, load.arrays(pixels, 64)),
        ]
        starts = servers_for(folders, contenders, options.checkout)
        rates |= rest(starts, loads[:1] if options.lone else loads, options)
    if "score" in options.parts:
        for name, folder in trained.items():
            rates |= score(name, folder, rows, pixels, options)
    if "help" in options.parts:
        print(f"\npcir --help: {median(seconds_of('--help') for _ in range(5)):.2f} s")
    print_summary(rates, aurocs)
    if options.lab:
        print_unseen_labs(options.lab)


if __name__ == "__main__":
    main()
