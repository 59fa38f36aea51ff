"""Ways to start, interrupt and read a run."""

import csv
import json
import sys
from pathlib import Path
from threading import Event

import pytest

from pcir.batch import Cancelled, score_dataset
from pcir.data import open_data


def write_manifest(manifest, paths):
    sites = ["synthetic-a", "elsewhere"]
    rows = [(path, sites[row % 2], f"s{row // 20}") for row, path in enumerate(paths)]
    with manifest.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "site", "slide"), *rows])
    return manifest


def read_rows(table):
    with table.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_record(table):
    return json.loads(Path(f"{table}.provenance.json").read_text())


def run(scorer, data, out, **options):
    return score_dataset(scorer, open_data(data), out, **options)


def interrupt(scorer, data, out, after=512, **options):
    cancel = Event()

    def progress(done, total):
        if done >= after:
            cancel.set()

    with pytest.raises(Cancelled):
        run(scorer, data, out, progress=progress, cancel=cancel, **options)


def command(*arguments):
    return [sys.executable, "-m", "pcir_cli", "score", *map(str, arguments)]
