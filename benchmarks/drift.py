"""How often the drift checks fire, on single slides and on random windows of 8.

    python benchmarks/drift.py MANIFEST BUNDLE... [--cache FOLDER] [--no-slow-shifts]

MANIFEST needs labels, and the bundles must be calibrated for its sites. The figures are over all
the bundles and sites. A site with too few or too small slides is sent without ids, in runs of 32.
"""

import argparse
import hashlib
import io
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import pcir
from pcir.data import open_data
from pcir.drift import RunningSum, Window
from pcir.drift.slide_check import MIN_PATCHES
from pcir.drift.window import RUN_PATCHES, WINDOW_SLIDES, SlideId
from pcir.imaging.decode import read_image
from pcir.imaging.stain import restain

WINDOWS = 300
RUNS = 60  # Drawn from a site that has no usable slide ids.


def blurred(sigma):
    return lambda pixels: Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(sigma))


def compressed(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=20)
    return file.getvalue()


UNSHIFTED = {
    "Normal patches, unshifted": (False,),
    "Patients as they come, tumour included": (False, True),
    "Only tumour patches": (True,),
}
GROSS = {
    "Greyscale": lambda x: Image.fromarray(x).convert("L"),
    "Red and blue swapped": lambda x: x[..., ::-1],
    "Washed out to half the contrast": lambda x: 255 - (255 - x) // 2,
    "Blur of σ 2.5": blurred(2.5),
    "Blur of σ 1.5": blurred(1.5),
}
SLOW = {
    "Haematoxylin ×0.6, eosin ×1.4": lambda x: restain(x, 0.6, 1.4),
    "Haematoxylin ×0.8, eosin ×1.2": lambda x: restain(x, 0.8, 1.2),
    "Haematoxylin ×0.55": lambda x: restain(x, 0.55, 1),
    "Haematoxylin ×1.5": lambda x: restain(x, 1.5, 1),
    "Eosin ×1.5": lambda x: restain(x, 1, 1.5),
    "Blue gain 0.9": lambda x: np.rint(x * [1, 1, 0.9]).astype(np.uint8),
    "JPEG quality 20": compressed,
}


@dataclass
class Site:
    """One site's rows under one bundle."""

    name: str
    rows: list
    scorer: pcir.Scorer
    cache: Path | None

    def observations(self, shift=None):
        """One for each row, with None for bare glass."""
        facts = [self.scorer.bundle.revision, shift, [row.path for row in self.rows]]
        file = self.cache and self.cache / f"{hashlib.sha256(str(facts).encode()).hexdigest()}.npz"
        if file and file.exists():
            stored = dict(np.load(file))
            found = dict(zip(stored["rows"].tolist(), stored["observations"], strict=True))
        else:
            change = (GROSS | SLOW).get(shift, np.asarray)
            rows = (replace(row, image=change(read_image(row.image))) for row in self.rows)
            scored = enumerate(scored.observation for _, scored in self.scorer.stream(rows))
            found = {index: observation for index, observation in scored if observation is not None}
            if file:
                np.savez(file, rows=list(found), observations=list(found.values()))
        return [found.get(index) for index in range(len(self.rows))]

    def slides(self, labels):
        """The indices of each slide's rows that have these labels, and whether ids are sent."""
        by_id = defaultdict(list)
        for index, row in enumerate(self.rows):
            if row.label in labels:
                by_id[row.slide].append(index)
        slides, rng = list(by_id.values()), np.random.default_rng(0)
        sizes = Counter(row.slide for row in self.rows)
        if np.median(list(sizes.values())) < RUN_PATCHES / 4:
            slides = [np.concatenate(slides)]
        if len(slides) >= WINDOW_SLIDES:
            return slides, True
        return [rng.choice(slides[run % len(slides)], RUN_PATCHES) for run in range(RUNS)], False

    def checks(self, labels, shift=None):
        """The check of each slide that is large enough for one."""
        observations, (slides, _) = self.observations(shift), self.slides(labels)
        sums = [
            RunningSum.of([observations[i] for i in s]) for s in slides if len(s) >= MIN_PATCHES
        ]
        return [self.scorer.monitor.check_slide(self.name, slide) for slide in sums]

    def reports(self, labels, shift=None, under=None):
        """The reports on random windows, sent under this site's name or another's."""
        observations, (slides, has_ids) = self.observations(shift), self.slides(labels)
        rng = np.random.default_rng(0)
        for _ in range(WINDOWS if has_ids or not (shift or under) else WINDOWS // 10):
            window = Window()
            for number in rng.choice(len(slides), WINDOW_SLIDES, replace=False):
                slide = SlideId.of(str(number) if has_ids else None)
                window.extend(slide, [observations[index] for index in slides[number]])
            yield self.scorer.monitor.report(under or self.name, window)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def commonest_changes(found):
    """The first change's name where it leads over a twentieth of the time, and its median size."""
    amounts = defaultdict(list)
    for change in (item.changes[0] for item in found if item.changes):
        amounts[change.name].append(change.amount or 0)
    return ", ".join(
        f"{name} {len(sizes) / len(found):.0%}" + f" ({np.median(sizes):+.0%})" * any(sizes)
        for name, sizes in sorted(amounts.items(), key=lambda item: -len(item[1]))
        if len(sizes) > len(found) / 20
    )


def print_slides(sites):
    print_row("Single slide", "Slides", "`warning`", "`unusable`", "Named first")
    print_row(*["---"] * 5)
    streams = [(name, labels, None) for name, labels in UNSHIFTED.items()]
    for name, labels, shift in streams + [(name, (False, True), name) for name in GROSS]:
        found = [check for site in sites for check in site.checks(labels, shift)]
        counts = Counter(check.quality for check in found)
        shares = [f"{counts[quality] / len(found):.1%}" for quality in ("warning", "unusable")]
        print_row(name, str(len(found)), *shares, commonest_changes(found))


def print_windows(sites, shifts):
    def print_stream(name, found):
        counts = Counter(report.state for report in found)
        shares = [f"{counts[state] / len(found):.1%}" for state in ("drift", "elevated")]
        print_row(name, *shares, commonest_changes(found))

    print_row("Window of 8", "`drift`", "`elevated`", "Named first")
    print_row(*["---"] * 4)
    streams = [(name, labels, None) for name, labels in UNSHIFTED.items()]
    for name, labels, shift in streams + [(name, (False,), name) for name in shifts]:
        print_stream(name, [report for site in sites for report in site.reports(labels, shift)])
    unnamed = [report for site in sites for report in site.reports((False, True), under="other")]
    print_stream("Patients as they come, under a name that is not calibrated", unnamed)
    if pairs := [(a, b) for a, b in permutations(sites, 2) if a.scorer is b.scorer]:
        found = [report for a, b in pairs for report in a.reports((False, True), under=b.name)]
        print_stream("One site's slides under another's name", found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("bundles", nargs="+")
    parser.add_argument("--cache", type=Path, help="A folder that keeps the scored patches.")
    parser.add_argument("--no-slow-shifts", action="store_true", help="Score half as much.")
    options = parser.parse_args()
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    rows = list(open_data(options.manifest))
    sites = [
        Site(name, [row for row in rows if row.site == name], scorer, options.cache)
        for scorer in (pcir.load(bundle, threads=1) for bundle in options.bundles)
        for name in sorted({row.site for row in rows})
    ]
    print_slides(sites)
    print()
    print_windows(sites, {} if options.no_slow_shifts else SLOW)


if __name__ == "__main__":
    main()
