"""A small lab: its scanner's slides, a model that gives them verdicts, and its reviewers' calls."""

import numpy as np

from pcir.bundle import open_bundle, write_bundle
from pcir.slides import score_slides
from tests.models.slides.pyramids import tissue, write_pyramid
from tests.serving.calls import answer

SITE = "synthetic-a"


def scan(path, seed, *, has_lesion=False):
    lesion = ((1, 1), (1, 2), (2, 1), (2, 2)) if has_lesion else ()
    return write_pyramid(path, (400, 300), {(96, 48): tissue(4, 6, seed=seed, anomalous=lesion)})


def with_verdicts(bundle, folder):
    """A copy whose normal slides all score halfway between a plain scan and one with a lesion."""
    slides = [scan(folder / "a.tif", 0), scan(folder / "b.tif", 0, has_lesion=True)]
    entries = score_slides(bundle, slides, folder / "results", site=SITE).entries
    scores = np.full(39, np.mean([entry.slide_score for entry in entries]), np.float32)
    opened = open_bundle(bundle)
    calibration = opened.calibration.with_slide_scores({SITE: scores})
    return write_bundle(folder / "bundle", opened.metadata, calibration, opened.contents()).path


def worklist(client, **query):
    return answer(client.get("/v1/worklist", params=query))["slides"]


def review(client, row, diagnosis, note=""):
    body = {"diagnosis": diagnosis, "note": note}
    return answer(client.post(f"/v1/worklist/{row['id']}/review", json=body))
