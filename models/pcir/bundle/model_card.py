"""The model card that travels in every bundle."""

from typing import Any

from pcir.bundle.metadata import DataCounts, Metadata
from pcir.calibration.conformal import scores_needed
from pcir.display import number

_USE = "To rank patches and slides for review, by how unlike normal tissue they are."
_HOLDS_PIXELS = (
    "\n\n**This bundle holds pictures of normal training patches**, to show beside flagged ones. "
    "Share it only with those who may see that tissue."
)


def model_card(metadata: Metadata, described: dict[str, Any], holds_pixels: bool) -> str:
    """Describe a model in Markdown: what it is for, what it learnt from, and whether it works."""
    rate, side = metadata.false_alarm_rate, metadata.input_size
    resolution = f"{metadata.mpp:g} µm per pixel" if metadata.mpp else "an unrecorded resolution"
    icc = "ignored" if metadata.icc == "ignore" else "converted to sRGB"
    thresholds = "".join(
        f"| {_cell(site)} | {own['patches']} | {own['slides'] or 'unknown'} | "
        f"{own['threshold']:.5g} | {number(own['highest_rate'], '.0%')} | {own['whole_slides']} |\n"
        for site, own in described["sites"].items()
    )
    return f"""\
# {_cell(metadata.name or metadata.detector)}

| Detector | Model | Revision | Created | Parent revision |
|---|---|---|---|---|
| {_cell(metadata.detector)} | {described["model"][:12]} | {described["revision"]} \
| {metadata.created:%Y-%m-%d %H:%M} UTC | {metadata.parent or "none"} |

It scores {side}×{side} patches at {resolution}, in {metadata.precision.upper()}; higher is more \
anomalous. Slides' ICC profiles are {icc}.

## Intended use

- **Tissue:** {_cell(metadata.tissue or "not stated. It is given with --tissue.")}
- **Purpose:** {_cell(metadata.intended_use or _USE)}
- **Limits:** This is research software, not a medical device. A patch or slide that is not \
flagged has not been found normal. Scores of another organ, stain or scale mean nothing.

## Validation

{_cell(metadata.check.message)}{_exports(metadata)}

## Training data

{_data(metadata)}{_HOLDS_PIXELS * holds_pixels}

## Thresholds

They flag {rate:.1%} of the calibration patches. On new slides like those, the mean false-positive \
rate is nearer to that the more slides there were, and is at most the highest rate below. It is \
different at another site, so run `pcir calibrate` for each new one. A verdict by slide, at \
{rate:.1%}, needs {scores_needed(rate)} whole normal slides of the site.

| Site | Calibration patches | Slides | Threshold | Highest rate | Whole normal slides |
|---|---|---|---|---|---|
{thresholds}| any other | | | {described["threshold"]:.5g} | | 0 |
"""


def _data(metadata: Metadata) -> str:
    data, known = metadata.data, DataCounts.model_fields
    facts = {title: f"{count:,}" for name, count in data if (title := known[name].title) and count}
    for site, own in data.sites.items():
        slides = f", from {own.slides:,} slides" if own.slides else ""
        facts[f"At {site}"] = f"{own.fitted:,} normal fitted and {own.held_out:,} held out{slides}"
    options = ((n, v) for n, v in metadata.options.items() if isinstance(v, str | int | float))
    facts["Options"] = ", ".join(f"{name} {value}" for name, value in options)
    facts["Weights of the terms"] = ", ".join(f"{n} {w:.2g}" for n, w in metadata.terms.items())
    lines = (_cell(f"- {what}: {fact}") for what, fact in facts.items() if fact)
    return "\n".join([_cell(metadata.learnt_from or ""), "", *lines]).strip()


def _exports(metadata: Metadata) -> str:
    exports = {"That check was of the FP32 model. This graph": metadata.parity}
    if built := metadata.engine:
        exports[f"The FP16 engine, for {built.gpu} and TensorRT {built.tensorrt},"] = built.parity
    return "".join(
        f"\n\n{export} follows FP32 with a rank correlation of {parity.rank_correlation:.3f} and "
        f"{parity.same_verdicts:.1%} of the same verdicts, on {parity.patches} {parity.source}."
        for export, parity in exports.items()
        if parity
    )


def _cell(name: str) -> str:
    """Keep a user's text in its cell, and out of any HTML that the card is rendered to."""
    return " ".join(name.split()).replace("|", r"\|").replace("<", r"\<")
