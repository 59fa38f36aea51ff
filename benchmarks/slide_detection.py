"""Detection on slides: by slide on mosaics of patches, and by tile and outline on real regions.

    python -m benchmarks.slide_detection BUNDLE --mosaics MANIFEST --regions FOLDER

A mosaic is one site's normal patches, drawn with replacement, and half of them have a square lesion
of its anomalous patches. Mosaics are not real slides: their neighbouring tiles are unrelated.
The regions are NAME.jpg at the model's resolution, each with its tumour white in NAME_mask.png.
"""

import argparse
import csv
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import shapely
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

import pcir
from pcir.calibration.slide_score import slide_score
from pcir.data import open_data
from pcir.evaluation.metrics import auroc
from pcir.imaging.tissue import GLASS_LEVEL
from pcir.slides import score_slides
from pcir.slides.tiling.quality import find_artefacts

CASES = {"9 tiles in 144": ((12, 12), 3), "4 tiles in 1,000": ((25, 40), 2)}


def tile_scores(scorer, rows):
    """Each patch's score, or NaN if a slide would leave it out as glass or as an artefact."""
    scores, glass = [], np.full(3, GLASS_LEVEL, np.uint8)
    for prepared, scored in scorer.stream(rows):
        is_ok = scored.result.status == "ok"
        is_sound = is_ok and find_artefacts(prepared.patch.pixels[None], glass) == [None]
        scores.append(scored.result.score if is_sound else np.nan)
    return np.array(scores)


def mosaic(rng, normal, anomalous, shape, lesion):
    """The index of the patch in each place."""
    chosen = rng.choice(normal, shape)
    top, left = (rng.integers(side - lesion + 1) for side in shape)
    chosen[top : top + lesion, left : left + lesion] = rng.choice(anomalous, (lesion, lesion))
    return chosen


def rules(scores, calibration, rate):
    known = ~np.isnan(scores)
    ranks = np.where(known, calibration.scores.searchsorted(scores) / len(calibration.scores), 0)
    squares = sliding_window_view(ranks, (2, 2))
    return {
        "flagged share": np.mean(scores[known] > calibration.threshold(rate)),
        "mean of the top tenth": np.sort(ranks[known])[-known.sum() // 10 :].mean(),
        "highest after 2×2 erosion": squares.min(axis=(2, 3)).max(),
        "highest 2×2 mean": squares.mean(axis=(2, 3)).max(),
        "slide score": slide_score(scores[known], np.argwhere(known)[:, ::-1], calibration),
    }


def mosaics(rows, count, shape, lesion):
    rng = np.random.default_rng(0)
    for site in sorted({row.site for row in rows}):
        normal, anomalous = (
            [n for n, row in enumerate(rows) if (row.site, row.label) == (site, label)]
            for label in (False, True)
        )
        for number in range(2 * count):
            yield site, number % 2, mosaic(rng, normal, anomalous, shape, lesion * (number % 2))


def report(name, found):
    sites, labels, values = map(np.array, zip(*found, strict=True))
    each = [
        f"{s} {auroc(values[sites == s], labels[sites == s] > 0):.3f}" for s in np.unique(sites)
    ]
    print(f"  {name:28}{auroc(values, labels > 0):.3f}   {'  '.join(each)}", flush=True)


def on_mosaics(scorer, manifest, count):
    rows = list(open_data(manifest))
    scores = tile_scores(scorer, rows)
    for case, (shape, lesion) in CASES.items():
        print(case)
        found = defaultdict(list)
        for site, label, chosen in mosaics(rows, count, shape, lesion):
            calibration = scorer.bundle.calibration.of(site)
            for rule, value in rules(scores[chosen], calibration, scorer.false_alarm_rate).items():
                found[rule].append((site, label, value))
        for rule, values in found.items():
            report(rule, values)


def against_mask(results, mask):
    """One region's tiles as (score, share of tumour, flagged), and its pixels by each outline."""
    tiles, best = [], np.zeros_like(mask)
    with (results / "tiles.csv").open() as file:
        for row in (row for row in csv.DictReader(file) if row["status"] == "ok"):
            x, y, width, height = (int(row[key]) for key in ("x", "y", "width", "height"))
            share = mask[y : y + height, x : x + width].mean()
            best[y : y + height, x : x + width] |= share >= 0.5
            tiles.append((float(row["score"]), share, row["is_anomaly"] == "true"))
    features = json.loads((results / "regions.geojson").read_text())["features"]
    outline = shapely.union_all([shapely.geometry.shape(one["geometry"]) for one in features])
    down, across = np.indices(mask.shape) + 0.5
    drawn = shapely.contains_xy(outline, across, down)
    return np.array(tiles), {"regions.geojson": drawn, "all": np.ones_like(mask), "best": best}


def on_regions(scorer, folder, out, site):
    mpp, regions = scorer.bundle.metadata.mpp or 1.0, []
    options = {"slide_mpp": mpp, "model_mpp": mpp, "site": site}
    for entry in score_slides(scorer, sorted(folder.glob("*.jpg")), out, **options).entries:
        mask = np.asarray(Image.open(entry.file.replace(".jpg", "_mask.png")).convert("L")) > 127
        tiles, outlines = against_mask(Path(out, entry.folder), mask)
        sizes = {k: (2 * (v & mask).sum(), v.sum() + mask.sum()) for k, v in outlines.items()}
        regions.append((tiles, sizes))

    def figures(chosen):
        score, share, flagged = np.vstack([regions[n][0] for n in chosen]).T
        tumour, normal = share >= 0.5, share == 0
        sums = {k: np.sum([regions[n][1][k] for n in chosen], axis=0) for k in regions[0][1]}
        return {
            "tumour tiles": tumour.sum(),
            "normal tiles": normal.sum(),
            "tile AUROC": auroc(score[tumour | normal], tumour[tumour | normal]),
            "sensitivity": flagged[tumour].mean(),
            "false positives": flagged[normal].mean(),
        } | {f"Dice, {name}": shared / total for name, (shared, total) in sums.items()}

    count, rng = len(regions), np.random.default_rng(0)
    draws = [figures(rng.integers(count, size=count)) for _ in range(1000)]
    print(f"{count} regions, with 95% intervals from resampling them")
    for name, value in figures(range(count)).items():
        low, high = np.quantile([draw[name] for draw in draws], [0.025, 0.975])
        print(f"  {name:28}{value:.3f} ({low:.3f} to {high:.3f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--mosaics", metavar="MANIFEST")
    parser.add_argument("--slides", type=int, default=300, help="Mosaics of each site and class.")
    parser.add_argument("--regions", type=Path, metavar="FOLDER")
    parser.add_argument("--site", help="The regions' site. By default they have none.")
    parser.add_argument("--out", help="Keep the regions' results here.")
    options = parser.parse_args()

    scorer = pcir.load(options.bundle)
    if options.mosaics:
        on_mosaics(scorer, options.mosaics, options.slides)
    if options.regions:
        with tempfile.TemporaryDirectory() as scratch:
            on_regions(scorer, options.regions, options.out or scratch, options.site)


if __name__ == "__main__":
    main()
