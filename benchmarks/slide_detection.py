"""Slide AUROC on mosaics of patches, for the slide score and for simpler rules.

    python -m benchmarks.slide_detection BUNDLE MANIFEST [--slides 300] [--files 0]

A mosaic is one site's normal patches, drawn with replacement, and half of them have a square lesion
of its anomalous patches. Mosaics are not real slides: their neighbouring tiles are unrelated.
`--files N` also writes N small mosaics a site and class as TIFF, and scores them as `pcir slide`.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import pcir
from pcir.calibration.slide_score import slide_score
from pcir.data import open_data
from pcir.evaluation.metrics import auroc
from pcir.imaging.decode import read_image
from pcir.imaging.tissue import GLASS_LEVEL
from pcir.slides import score_slides
from pcir.slides.tiling.quality import find_artefacts
from tests.models.slides.pyramids import write_pyramid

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


def through_files(scorer, rows, count):
    mpp, found = scorer.bundle.metadata.mpp or 1.0, []
    for site, label, chosen in mosaics(rows, count, *CASES["9 tiles in 144"]):
        pixels = np.vstack([np.hstack([read_image(rows[n].image) for n in row]) for row in chosen])
        with tempfile.TemporaryDirectory() as folder:
            path = write_pyramid(Path(folder, "a.tif"), pixels.shape[:2], {(0, 0): pixels}, mpp=mpp)
            [entry] = score_slides(scorer, path, folder, site=site, model_mpp=mpp).entries
        found.append((site, label, entry.slide_score, entry.quality))
    report("9 in 144, through files", [one[:3] for one in found if one[2] is not None])
    print("  quality:", *np.unique([one[3] for one in found], return_counts=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("manifest")
    parser.add_argument("--slides", type=int, default=300, help="Of each site and class.")
    parser.add_argument("--files", type=int, default=0)
    options = parser.parse_args()

    scorer, rows = pcir.load(options.bundle), list(open_data(options.manifest))
    scores = tile_scores(scorer, rows)
    for case, (shape, lesion) in CASES.items():
        print(case)
        found = defaultdict(list)
        for site, label, chosen in mosaics(rows, options.slides, shape, lesion):
            calibration = scorer.bundle.calibration.of(site)
            for rule, value in rules(scores[chosen], calibration, scorer.false_alarm_rate).items():
                found[rule].append((site, label, value))
        for rule, values in found.items():
            report(rule, values)
    if options.files:
        through_files(scorer, rows, options.files)


if __name__ == "__main__":
    main()
