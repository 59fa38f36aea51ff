"""A patch's result beside its heat map and the normal training patches most like it."""

import base64
import html
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from PIL import Image

from pcir.bundle.neighbours import Neighbour, Neighbours
from pcir.data import Row
from pcir.imaging.heatmaps import HeatScale, draw_heat
from pcir.imaging.patches import Patch
from pcir.results import Result
from pcir.scorer import Scorer


@dataclass(frozen=True)
class Explanation:
    """What there is to see of one patch. A notebook shows it as a row of pictures.

    Attributes:
        patch: As the model saw it. None if it was rejected.
        heat: The patch under its heat map, if it is flagged and the detector has a map.
        neighbours: The normal training patches whose embeddings are nearest, nearest first.
    """

    result: Result = field(repr=False)
    patch: Image.Image | None = None
    heat: Image.Image | None = None
    neighbours: list[Neighbour] = field(default_factory=list)

    def pictures(self) -> list[tuple[str, str]]:
        """Return each picture's caption and data URL."""
        own = [("The patch", self.patch), ("Its heat map", self.heat)]
        return [(caption, data_url(_png(picture))) for caption, picture in own if picture] + [
            (f"Nearest normal, from {near.site}", data_url(near.jpeg, "jpeg"))
            for near in self.neighbours
        ]

    def _repr_html_(self) -> str:
        result = self.result
        verdict = "flagged" if result.is_anomaly else "not flagged"
        said = f"{verdict}, p = {result.p_value:.3f}" if result.p_value else result.message
        cells = "".join(
            f'<td><img src="{url}" width="96"><br>{html.escape(caption)}</td>'
            for caption, url in self.pictures()
        )
        return f"<p>{html.escape(f'{result.name}: {said}')}</p><table><tr>{cells}</tr></table>"


class Explanations(list[Explanation]):
    """A list of explanations that a notebook shows as pictures."""

    def _repr_html_(self) -> str:
        return "\n".join(explanation._repr_html_() for explanation in self)


def explain_rows(
    scorer: Scorer, rows: Iterable[Row], kept: Neighbours | None, count: int
) -> Iterator[Explanation]:
    """Score each row, and find `count` neighbours for it among any `kept` patches."""
    for (row, patch, _), (result, _) in scorer.stream(rows, heatmap=True):
        if not isinstance(patch, Patch):
            yield Explanation(result)
            continue
        heat = None
        if result.heatmap and result.is_anomaly:
            scale = HeatScale.of(scorer.bundle.calibration.of(row.site), scorer.false_alarm_rate)
            heat = draw_heat(patch.pixels, result.heatmap, result.score, True, scale)
        nearest = kept.nearest(scorer.embed([patch.pixels])[0], count) if kept else []
        yield Explanation(result, Image.fromarray(patch.pixels), heat, nearest)


def data_url(image: bytes, kind: str = "png") -> str:
    """Return a URL that holds an encoded image."""
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _png(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
