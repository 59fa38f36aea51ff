"""Calibration on undiagnosed slides, beside one that is told the diagnoses and one that takes all.

    python -m benchmarks.routine_calibration BUNDLE MANIFEST [--site NAME] [--draws 100]

MANIFEST's patches are scored once. Each draw deals normal ones into slides of up to 36 tiles, puts
a lesion on a third of them, and measures each threshold on the patches that it did not deal. A
mosaic takes its tiles from any slide. A bag takes them from one real slide, and so keeps how much
slides differ; there are bags only where MANIFEST names enough slides.
"""

import argparse

import numpy as np

import pcir
from pcir.calibration.screening import screen_slides
from pcir.data import open_data

SLIDES, TILES = 24, 36
# The share of slides with tumour, and of such a slide's tiles.
CASES = [
    (0, 0),
    *((1 / 3, tiles / 36) for tiles in (2, 6, 14, 36)),
    *((share, 14 / 36) for share in (2 / 3, 1)),
]


def mosaics(rng, normal, _):
    dealt, others = np.array_split(rng.permutation(normal), 2)
    return list(rng.choice(dealt, (SLIDES, TILES))), others


def bags(rng, _, slides):
    count, order = min(SLIDES, len(slides) * 2 // 3), rng.permutation(len(slides))
    dealt = [rng.permutation(slides[index])[:TILES] for index in order[:count]]
    return dealt, np.concatenate([slides[index] for index in order[count:]])


def draw(rng, deal, scores, case, known, rate):
    """Whether it stopped, the share set aside, and each threshold's two rates."""
    normal, slides, anomalous = scores
    dealt, other_normal = deal(rng, normal, slides)
    lesions, other_anomalous = np.array_split(rng.permutation(anomalous), 2)
    clean = [slide.copy() for slide in dealt]
    with_tumour = int(case[0] * len(dealt) + 1e-9)
    for slide in dealt[:with_tumour]:
        size = max(1, round(case[1] * len(slide)))
        slide[:size] = rng.choice(lesions, size)
    is_normal, doubt = screen_slides(dealt, known)
    screened = [slide for slide, kept in zip(dealt, is_normal, strict=True) if kept]
    figures = [bool(doubt), 1 - is_normal.mean()]
    for chosen in (clean[with_tumour:] or clean, dealt, screened):
        pooled = np.sort(np.concatenate(chosen))
        threshold = pooled[-int(rate * (len(pooled) + 1))]
        figures += [np.mean(other_normal > threshold), np.mean(other_anomalous > threshold)]
    return figures


def report(case, draws):
    name = f"{case[0]:4.0%} of slides, {case[1]:4.0%} of tiles"
    stopped, kept = draws[:, 0].mean(), draws[draws[:, 0] == 0, 2:]
    if not len(kept):
        print(f"  {name}   every draw stopped")
        return
    if case[0]:
        told, every, screened = kept[:, 1::2].T
        met = f"within 10 points in {np.mean(told - screened <= 0.1):.0%}"
    else:
        told, every, screened = kept[:, ::2].T
        within = [np.mean((rates >= 0.03) & (rates <= 0.09)) for rates in (screened, told)]
        met = f"3-9% in {within[0]:.0%} (told: {within[1]:.0%})"
        met += f"; set aside {draws[:, 1].mean():.0%} of slides"
    figures = f"told {told.mean():.1%}, all {every.mean():.1%}, screened {screened.mean():.1%}"
    print(f"  {name}   {figures}; {met}; stopped {stopped:.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("manifest")
    parser.add_argument("--site")
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()

    scorer = pcir.load(options.bundle)
    rows = (row for row in open_data(options.manifest) if options.site in (None, row.site))
    found = [(p.row, s.result.score) for p, s in scorer.stream(rows) if s.result.status == "ok"]
    values, labels = np.array([s for _, s in found]), np.array([r.label for r, _ in found], bool)
    names = np.array([row.slide or "" for row, _ in found])
    each = (values[~labels & (names == name)] for name in np.unique(names) if name)
    scores = values[~labels], [slide for slide in each if len(slide) >= 12], values[labels]

    known, rate = scorer.bundle.calibration, scorer.false_alarm_rate
    print("With no tumour the figures are false-positive rates, and otherwise sensitivities.")
    for deal in (mosaics, bags) if len(scores[1]) >= 18 else (mosaics,):
        print(deal.__name__)
        for case in CASES:
            rng = np.random.default_rng(0)
            draws = [draw(rng, deal, scores, case, known, rate) for _ in range(options.draws)]
            report(case, np.array(draws, float))


if __name__ == "__main__":
    main()
