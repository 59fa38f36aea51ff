"""How often each drift alarm fires, on random windows of 8 patients.

    python benchmarks/drift.py MANIFEST BUNDLE...

MANIFEST needs labels and slides. The figures are means over the bundles.
"""

import io
import sys
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from PIL import Image, ImageFilter

import pcir
from pcir.data import open_data
from pcir.drift import Window
from pcir.imaging.decode import read_image
from pcir.imaging.stain import restain

WINDOWS = 500
COUNTED = ("drift", "elevated", "acquisition", "features", "anomaly_rate")


def compressed(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=20)
    return file.getvalue()


SHIFTS = {
    "Haematoxylin ×0.6, eosin ×1.4": lambda x: restain(x, 0.6, 1.4),
    "Haematoxylin ×0.8, eosin ×1.2": lambda x: restain(x, 0.8, 1.2),
    "Blue gain 0.9": lambda x: np.rint(x * [1, 1, 0.9]).astype(np.uint8),
    "Blur of σ 1.5": lambda x: Image.fromarray(x).filter(ImageFilter.GaussianBlur(1.5)),
    "JPEG quality 20": compressed,
}


def streams(rows):
    normal = [row for row in rows if not row.label]
    yield "Normal patches, unshifted", normal
    yield "Patients as they come, tumour included", rows
    yield "Only tumour patches", [row for row in rows if row.label]
    for name, shift in SHIFTS.items():
        yield name, [replace(row, image=shift(read_image(row.image))) for row in normal]


def reports(scorer, rows):
    slides = defaultdict(list)
    for _, (result, observation) in scorer.stream(rows):
        if observation is not None:
            slides[result.slide].append(observation)
    rng = np.random.default_rng(0)
    for _ in range(WINDOWS):
        window = Window()
        for slide in rng.choice(sorted(slides), 8, replace=False).tolist():
            for observation in slides[slide]:
                window.add(slide, observation)
        yield scorer.monitor.report(rows[0].site, window)


def main(manifest, *bundles):
    scorers = [pcir.load(bundle) for bundle in bundles]
    print("| Stream |", " | ".join(f"`{name}`" for name in COUNTED), "| Moved most |")
    print("|---" * (len(COUNTED) + 2) + "|")
    for name, rows in streams(list(open_data(manifest))):
        found = [report for scorer in scorers for report in reports(scorer, rows)]
        counts = Counter(word for report in found for word in (report.state, *report.causes))
        moved = Counter(word for r in found for word in r.signals["acquisition"].moved[:1])
        shares = [f"{counts[word] / len(found):.1%}" for word in COUNTED]
        leading = [
            f"{w} {n / len(found):.0%}" for w, n in moved.most_common() if n > len(found) / 20
        ]
        print("|", " | ".join([name, *shares, ", ".join(leading)]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
