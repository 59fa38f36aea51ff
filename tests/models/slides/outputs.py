"""Reading what `pcir slide` writes."""

import csv
import json

SITE = "synthetic-a"


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(path.read_text())


def table(folder):
    return {(int(row["x"]), int(row["y"])): row for row in read_csv(folder / "tiles.csv")}


def scores(folder):
    return [float(row["score"]) for row in table(folder).values()]


def timeless_rows(out):
    return [row | {"scored_at": None} for row in read_csv(out / "worklist.csv")]
