"""The server's speed against anomalib's STFPM behind a plain BentoML service, in one run.

    python benchmarks/speed.py DATA WORK [--bundle fast-int8=FOLDER]

DATA is a folder with train.csv and valid.csv, of 96×96 JPEG patches. WORK keeps the models that
are trained, for the next run; --bundle gives one that is ready. `free` is a model that costs
nothing, which shows the ceiling of one worker. Give it an idle machine. Linux only.
"""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import bare
import load
import numpy as np
import uvloop
from contenders import MODELS, Contenders, parser_for
from peer.launch import running_peer, setups

from pcir.imaging.decode import read_image
from pcir.parallel import available_cores
from pcir_cli.local_server import running_server

GRAPH, LONE, ARRAYS = "Bare graph", "1 client, one patch a request", "4 clients, `.npy` of 64"


def start(stack, folders):
    """Start a server for each model, and for the peer one for each way to set it up."""
    servers = []
    for name, folder in folders.items():
        if name == "peer":
            starts = [running_peer(folder, setup) for setup in setups(available_cores())]
        else:
            starts = [running_server(folder, "--runtime=cpu", *["--workers=1"] * (name == "free"))]
        servers += [(name, stack.enter_context(each)) for each in starts]
    return servers


def measure(servers, loads, seconds, rounds):
    """Give each model's best figures. Servers take turns, so a slow minute is slow for all."""
    runs, cpu = defaultdict(list), defaultdict(float)
    for _, server in servers:  # BentoML fits its batching to the first requests.
        uvloop.run(load.in_turn(server, loads[LONE][2], 16, seconds))
    for kind in [*loads] * rounds:
        clients, _, requests = loads[kind]
        for name, server in servers:
            # The peer takes no arrays, and after a burst its batching holds a lone client back.
            if name != "peer" or kind not in (LONE, ARRAYS):
                key, before = (kind, name, server.url), load.cpu_seconds(server)
                runs[key].append(uvloop.run(load.in_turn(server, requests, clients, seconds)))
                cpu[key] += load.cpu_seconds(server) - before
    figures = defaultdict(list)
    for key, each in runs.items():
        patches, replies = loads[key[0]][1], [reply for run in each for reply in run]
        rate = patches * median(map(load.per_second, each))
        waits = load.latency_ms(replies, 50), load.latency_ms(replies, 99)
        figures[key[:2]].append((rate, *waits, 1e3 * cpu[key] / len(replies)))
    return {key: max(each) for key, each in figures.items()}


def main():
    parser = parser_for(__doc__)
    default = ["peer", "default", "fast-int8", "free"]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=default)
    parser.add_argument("--seconds", type=float, default=1.5, help="Of each load in each round.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    contenders = Contenders(options.data, options.work, dict(options.bundle))
    folders = {name: contenders.model(name) for name in options.models}
    files = [Path(row.image) for row in contenders.valid()[:1024]]
    pixels = np.stack(list(map(read_image, files)))
    loads = {  # Clients, patches a request, and the requests.
        LONE: (1, 1, load.forms(files, 1)),
        "16 clients, one patch a request": (16, 1, load.forms(files, 1)),
        "4 clients, forms of 64 files": (4, 64, load.forms(files, 64)),
        ARRAYS: (4, 64, load.arrays(pixels, 64)),
    }
    with ExitStack() as stack:
        servers = start(stack, folders)
        figures = measure(servers, loads, options.seconds, options.rounds)
        peaks = {name: f"{load.worker_mb(server):.0f}" for name, server in servers}
    for name in folders.keys() - {"free"}:
        timers = bare.graph_timers(name, folders[name], pixels, options.seconds / 2)
        rates = [median(time() for _ in range(options.rounds)) for time in timers]
        figures[GRAPH, name] = (max(rates),)

    def row(title, kind, form):
        cells = [form.format(*figures[kind, n]) if (kind, n) in figures else "" for n in folders]
        print(f"| {title} | {' | '.join(cells)} |")

    print(f"| Patches a second | {' | '.join(folders)} |\n{'|---' * (len(folders) + 1)}|")
    for kind in (GRAPH, *loads):
        row(kind, kind, "{:,.0f}")
    for kind in list(loads)[:2]:
        row(f"p50 / p99 in ms, {kind.partition(',')[0]}", kind, "{1:.1f} / {2:.0f}")
    row("CPU ms a request, 16 clients", list(loads)[1], "{3:.2f}")
    print(f"| A worker's peak memory, MB | {' | '.join(peaks[name] for name in folders)} |")


if __name__ == "__main__":
    main()
