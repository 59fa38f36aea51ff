"""The model card that travels in every bundle."""

from pcir.bundle.metadata import Metadata, Parity
from pcir.calibration.conformal import Calibration


def model_card(metadata: Metadata, calibration: Calibration) -> str:
    data, rate, side = metadata.data, metadata.false_alarm_rate, metadata.input_size
    resolution = f"{metadata.mpp:g} µm a pixel" if metadata.mpp else "an unrecorded resolution"
    training = "\n".join(
        f"| {_cell(site)} | {counts.fitted} | {counts.held_out} | {counts.slides or 'unknown'} |"
        for site, counts in data.sites.items()
    )
    thresholds = "\n".join(
        f"| {_cell(site)} | {len(profile.scores)} | {profile.slide_count or 'unknown'} "
        f"| {profile.threshold(rate):.5g} |"
        for site, profile in [*calibration.sites.items(), ("any other", calibration.pooled)]
    )
    options = "\n".join(
        f"| {name} | {value} |"
        for name, value in metadata.options.items()
        if isinstance(value, str | int | float)
    )
    return f"""\
# {metadata.detector} anomaly detector

It scores {side}×{side} patches at {resolution}, in {metadata.precision.upper()}; higher is more \
anomalous. This is research software, not a medical device.

## Does it work?

{metadata.check.message}{_exports(metadata)}

## Training data

{data.normal} normal rows ({data.unlabelled} of them unlabelled) and {data.anomalous} anomalous \
ones, of which {data.known_anomalies} were used as known anomalies.

| Site | Patches fitted | Patches held out | Slides |
|---|---|---|---|
{training}

## Thresholds

They flag {rate:.1%} of normal patches on average over slides like the calibration ones, not on \
each slide. A threshold does not travel: run `pcir calibrate` for each new site.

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
    return name.replace("|", r"\|")
