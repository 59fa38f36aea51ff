"""Gathers what the page shows, and fills the template."""

import base64
import io
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import jinja2
from PIL import Image

from pcir.calibration.fit import measure
from pcir.data.sampling import balanced_order
from pcir.evaluation import plots
from pcir.evaluation.evaluate import Evaluation, Outcome, as_table, caveats
from pcir.imaging.decode import resize
from pcir.imaging.heatmaps import heat_range, overlay
from pcir.imaging.patches import Patch
from pcir.scorer import Scorer

GALLERY = 10
EMBEDDED = 400  # Patches of each label in the t-SNE.
_THUMBNAIL = 96


def render_report(
    scorer: Scorer, data: str, outcomes: list[Outcome], evaluation: Evaluation
) -> str:
    scored = [outcome for outcome in outcomes if outcome.result.score is not None]
    # By p-value first, since raw scores of two sites are not on one scale.
    ranked = sorted(
        (outcome for outcome in scored if outcome.result.status == "ok"),
        key=lambda outcome: (outcome.result.p_value, -(outcome.result.score or 0)),
    )
    false_alarms = [o for o in ranked if o.row.label is False and o.result.is_anomaly]
    misses = [o for o in reversed(ranked) if o.row.label and not o.result.is_anomaly]
    galleries = {
        "Most anomalous": ranked,
        "Worst false alarms": false_alarms,
        "Worst misses": misses,
    }

    normal, anomalous = (
        measure(
            scorer.runtime,
            balanced_order(o.row for o in ranked if o.row.label is label)[:EMBEDDED],
            scorer.runtime.side,
        )
        for label in (False, True)
    )
    figures = {
        "ROC and scores, by site": plots.by_site(scorer, scored),
        "False alarms against the promised rate": plots.false_alarms(scorer, ranked),
        "Embeddings, by site": plots.embeddings(normal, anomalous),
    }
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(
        data=data,
        model=scorer.describe(),
        table=as_table(evaluation),
        caveats=caveats(evaluation),
        figures={title: _url(png) for title, png in figures.items() if png},
        galleries={title: list(_cards(scorer, o[:GALLERY])) for title, o in galleries.items()},
    )


def _cards(scorer: Scorer, outcomes: list[Outcome]) -> Iterator[dict[str, Any]]:
    for (row, patch, _), (result, _) in scorer.stream((o.row for o in outcomes), heatmap=True):
        if isinstance(patch, Patch):
            pixels = resize(patch.pixels, _THUMBNAIL)
            pictures = [Image.fromarray(pixels)]
            if result.heatmap:
                pictures.append(overlay(pixels, result.heatmap, *heat_range(scorer, row.site)))
            yield {"row": row, "result": result, "pictures": [_url(_png(p)) for p in pictures]}


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
