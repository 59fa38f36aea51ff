"""The model card that travels in every bundle."""

from pcir.bundle.metadata import GRAPH, NEIGHBOURS, Metadata, Parity, revision_of
from pcir.calibration.conformal import Calibration

_HOLDS_PIXELS = (
    "\n\n**This bundle holds pictures of normal training patches**, to show beside flagged ones. "
    "Share it only with those who may see that tissue."
)


def model_card(metadata: Metadata, calibration: Calibration) -> str:
    """Describe a model in Markdown: what it is, what it learnt from, and whether it works."""
    data, rate, side = metadata.data, metadata.false_alarm_rate, metadata.input_size
    resolution = f"{metadata.mpp:g} µm per pixel" if metadata.mpp else "an unrecorded resolution"
    icc = "ignored" if metadata.icc == "ignore" else "converted to sRGB"
    pixels = _HOLDS_PIXELS if NEIGHBOURS in metadata.files else ""
    training = "\n".join(
        f"| {_cell(site)} | {counts.fitted} | {counts.held_out} | {counts.slides or 'unknown'} |"
        for site, counts in data.sites.items()
    )
    thresholds = "\n".join(
        f"| {_cell(site)} | {len(own.scores)} | {own.slide_count or 'unknown'} "
        f"| {own.threshold(rate):.5g} |"
        for site, own in [*calibration.sites.items(), ("any other", calibration.pooled)]
    )
    options = "\n".join(
        f"| {name} | {value} |"
        for name, value in metadata.options.items()
        if isinstance(value, str | int | float)
    )
    return f"""\
# {_cell(metadata.name or metadata.detector)}

| Detector | Model | Revision | Created | Parent revision |
|---|---|---|---|---|
| {metadata.detector} | {metadata.files[GRAPH][:12]} | {revision_of(metadata)} \
| {metadata.created:%Y-%m-%d %H:%M} UTC | {metadata.parent or "none"} |

It scores {side}×{side} patches at {resolution}, in {metadata.precision.upper()}; higher is more \
anomalous. Slides' ICC profiles are {icc}. This is research software, not a medical device.

## Does it work?

{metadata.check.message}{_exports(metadata)}

## Training data

{data.normal} normal rows ({data.unlabelled} of them unlabelled) and {data.anomalous} anomalous \
ones, of which {data.known_anomalies} were used as known anomalies.{pixels}

| Site | Patches fitted | Patches held out | Slides |
|---|---|---|---|
{training}

## Thresholds

They flag {rate:.1%} of normal patches on average over slides like the calibration ones, not on \
each slide. A threshold set at one site gives a different false-positive rate at another, so run \
`pcir calibrate` for each new site.

| Site | Calibration patches | Slides | Threshold |
|---|---|---|---|
{thresholds}

## Options

| Option | Value |
|---|---|
{options}
"""


def _exports(metadata: Metadata) -> str:
    notes = ""
    if metadata.parity:
        notes += f"\n\nThat check was of the FP32 model. This graph {_follows(metadata.parity)}"
    if (engine := metadata.engine) and engine.parity:
        built = f"for {engine.gpu} and TensorRT {engine.tensorrt}"
        notes += f"\n\nThe FP16 engine, built {built}, {_follows(engine.parity)}"
    return notes


def _follows(parity: Parity) -> str:
    return (
        f"follows FP32 with a rank correlation of {parity.rank_correlation:.3f} and "
        f"{parity.same_verdicts:.1%} of the same verdicts, on {parity.patches} {parity.source}."
    )


def _cell(name: str) -> str:
    """Keep a user's text in its cell, and out of any HTML that the card is rendered to."""
    return " ".join(name.split()).replace("|", r"\|").replace("<", r"\<")
