"""The model card that travels in every bundle."""

from pcir.bundle.metadata import GRAPH, NEIGHBOURS, Metadata, Parity, revision_of
from pcir.calibration.conformal import Calibration, scores_needed

_USE = "To rank patches and slides for review, by how unlike normal tissue they are."
_HOLDS_PIXELS = (
    "\n\n**This bundle holds pictures of normal training patches**, to show beside flagged ones. "
    "Share it only with those who may see that tissue."
)


def model_card(metadata: Metadata, calibration: Calibration) -> str:
    """Describe a model in Markdown: what it is for, what it learnt from, and whether it works."""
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
        f"| {own.threshold(rate):.5g} | {len(own.slide_scores)} |"
        for site, own in [*calibration.sites.items(), ("any other", calibration.pooled)]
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
| {_cell(metadata.detector)} | {metadata.files[GRAPH][:12]} | {revision_of(metadata)} \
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

{_data(metadata)}{pixels}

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
