"""The model card that travels in every bundle."""

from typing import Any

from pcir.bundle.metadata import Metadata
from pcir.calibration.conformal import scores_needed

_USE = "To rank patches and slides for review, by how unlike normal tissue they are."
_HOLDS_PIXELS = (
    "\n\n**This bundle holds pictures of normal training patches**, to show beside flagged ones. "
    "Share it only with those who may see that tissue."
)


def model_card(metadata: Metadata, described: dict[str, Any], holds_pixels: bool) -> str:
    """Describe a model in Markdown: what it is for, what it learnt from, and whether it works."""
    data, rate, side = metadata.data, metadata.false_alarm_rate, metadata.input_size
    resolution = f"{metadata.mpp:g} µm per pixel" if metadata.mpp else "an unrecorded resolution"
    icc = "ignored" if metadata.icc == "ignore" else "converted to sRGB"
    training = "\n".join(
        f"| {_cell(site)} | {counts.fitted} | {counts.held_out} | {counts.slides or 'unknown'} |"
        for site, counts in data.sites.items()
    )
    thresholds = "\n".join(
        f"| {_cell(site)} | {own['patches']} | {own['slides'] or 'unknown'} "
        f"| {own['threshold']:.5g} | {own['whole_slides']} |"
        for site, own in described["sites"].items()
    )
    options = "\n".join(
        f"| {_cell(name)} | {_cell(str(value))} |"
        for name, value in metadata.options.items()
        if isinstance(value, str | int | float)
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

| Site | Patches fitted | Patches held out | Slides |
|---|---|---|---|
{training}

## Thresholds

They flag {rate:.1%} of normal patches on average over slides like the calibration ones, not on \
each slide. A threshold set at one site gives a different false-positive rate at another, so run \
`pcir calibrate` for each new site. A verdict by slide, at the same rate, needs \
{scores_needed(rate)} whole normal slides of the site.

| Site | Calibration patches | Slides | Threshold | Whole normal slides |
|---|---|---|---|---|
{thresholds}
| any other | | | {described["threshold"]:.5g} | 0 |

## Options

| Option | Value |
|---|---|
{options}
"""


def _data(metadata: Metadata) -> str:
    data = metadata.data
    counts = {
        "Normal patches": data.normal,
        "Of those, taken as normal with no label": data.unlabelled,
        "Anomalous patches": data.anomalous,
        "Of those, fitted on": data.known_anomalies,
        "Slides diagnosed as normal": data.normal_slides,
        "Slides diagnosed as anomalous": data.anomalous_slides,
        "Unlabelled tiles of those that were fitted on": data.diagnosed_tiles,
        "Patches left out as unknown": data.unknown,
    }
    lines = [f"- {what}: {count:,}" for what, count in counts.items() if count]
    if terms := ", ".join(f"{name} {weight:.2g}" for name, weight in metadata.terms.items()):
        lines.append(f"- Weights of the score's terms: {terms}")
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
