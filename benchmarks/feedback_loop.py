"""The review loop on real tissue, with the data set's labels standing in for a pathologist's.

    python benchmarks/feedback_loop.py DATA/colon --site torino

A model that has not seen the site scores the site's rows of train.csv through a real server. A
random sample and the most suspicious other patches are reviewed. The exported labels then calibrate
the model, or join its data for retraining. All three models are measured on the site's rows of
valid.csv.
"""

import argparse
import random
import tempfile
from pathlib import Path

import pandas

import pcir
import pcir_training
from pcir.display import number, text_table
from pcir_cli.local_server import running_server

RANDOM_SAMPLE, MOST_SUSPICIOUS, MAX_PATCHES = 400, 60, 800


def read_manifest(path: Path) -> pandas.DataFrame:
    table = pandas.read_csv(path, dtype={"slide": str}).rename(columns={"environment": "site"})
    return table.assign(path=[str(path.resolve().parent / name) for name in table.path])


def review(client: pcir.Client, patches: pandas.DataFrame, site: str) -> None:
    """Score the patches, and send back the labels of a random sample and of the worst others."""
    results = client.score(patches.path, site).to_pandas()
    scored = patches[["path", "site", "label"]].assign(is_anomaly=results.is_anomaly.to_numpy())
    drawn = scored.index.isin(random.Random(0).sample(list(scored.index), RANDOM_SAMPLE))
    suspicious = scored.assign(score=results.score.to_numpy())[~drawn].nlargest(
        MOST_SUSPICIOUS, "score"
    )
    client.send_feedback(scored[drawn].assign(sampling="random"))
    client.send_feedback(suspicious.drop(columns="score"))
    rows = [["sampling", "labels", "false-positive rate", "sensitivity", "promise broken"]]
    for found in client.feedback(site):
        rates = [
            number(rate and rate["value"], ".1%", rate and (rate["low"], rate["high"]))
            for rate in (found["false_positive_rate"], found["sensitivity"])
        ]
        rows.append([found["sampling"], str(found["labels"]), *rates, str(found["promise_broken"])])
    print(text_table(rows), end="\n\n")


def main(data: Path, site: str, work: Path) -> None:
    train, valid = (read_manifest(data / name) for name in ("train.csv", "valid.csv"))
    elsewhere = train[(train.site != site) & (train.label == 0)]
    first = pcir_training.train(elsewhere, work / "first", max_patches=MAX_PATCHES)
    with running_server(first) as server, pcir.Client(server.url) as client:
        review(client, train[train.site == site], site)
        export = client.feedback_manifest().save(work / "reviews.csv")

    pcir.calibrate(first, export, work / "calibrated", site=site)
    both = pandas.concat([elsewhere, pandas.read_csv(export, dtype={"slide": str})])
    pcir_training.train(both, work / "retrained", max_patches=MAX_PATCHES)

    rows = [["model", "AUROC", "false-positive rate", "sensitivity"]]
    for name in ("first", "calibrated", "retrained"):
        found = pcir.evaluate(work / name, valid[valid.site == site]).overall
        rates = (number(rate, ".1%") for rate in (found.false_alarm_rate, found.sensitivity))
        rows.append([name, number(found.auroc), *rates])
    print(text_table(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder with train.csv and valid.csv.")
    parser.add_argument("--site", required=True, help="The site to leave out of training.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, arguments.site, Path(folder))
