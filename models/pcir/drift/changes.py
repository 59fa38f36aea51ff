"""Turns a shift in the stain and focus statistics into words that a laboratory can act on.

Each fault moves the statistics along a known direction. The one that explains the shift best by
generalised least squares, beside any share of anomalous tissue, is named, with its fitted size.
"""

import math

import numpy as np

from pcir.calibration.reference import Floats
from pcir.drift.report import Change
from pcir.imaging.stain import MIX, UNMIX
from pcir.imaging.tissue import BLUE_CONTRAST, DENSITY_OFFSET, LOG_DENSITY, SHARPNESS, WHITE_LEVEL

GREYSCALE = Change("colour", None, "greyscale")
SWAPPED = Change("colour", None, "red and blue channels swapped")
OTHER_COLOURS = Change("colour", None, "colours that no change of stain explains")
OTHER_TISSUE = Change("tissue", None, "tissue unlike the calibration's")

_STAIN = slice(0, WHITE_LEVEL + 1)  # The statistics that the models predict.
_CHANNELS = {"red": [1, 0, 0], "green": [0, 1, 0], "blue": [0, 0, 1], "": [1, 1, 1]}
# How the contrasts in red and green, and the white level, follow each stain.
_FOLLOWING = np.array([[1.0, 0.5, -0.02], [0.05, 0.6, -0.01]])
_COST = 3  # In chi-square, by which both stains, or the lamp, must beat one stain as the cause.
_BLURRED = 0.12  # Stain moves the log sharpness by less than this.


def describe(
    now: Floats, before: Floats, noise: Floats, anomalies: Floats, flagged: float
) -> list[Change]:
    """Name what moved, the best lead first.

    `now` and `before` are the mean statistics of the traffic and of the reference, and `noise` the
    covariance of their difference. The share that is `flagged` bounds how much of the `anomalies`'
    shift the traffic may hold.
    """
    anomalies = anomalies * min(1, 0.1 + 3 * flagged)
    if is_greyscale(now) and not is_greyscale(before):
        return [GREYSCALE]
    gap = now[SHARPNESS] - before[SHARPNESS]
    error = np.sqrt(noise.diagonal()[SHARPNESS])
    if abs(gap[0]) > max(_BLURRED, 3 * error[0]):  # Blur moves every other statistic too.
        sharpness = _change("sharpness", math.expm1(gap[0]), "sharpness")
        # Focus leaves the hue alone, and stain the sharpness. Another tissue moves both.
        contrast = now[BLUE_CONTRAST] - before[BLUE_CONTRAST] if len(now) > BLUE_CONTRAST else 0
        hue = max(np.ptp((now - before)[LOG_DENSITY]), abs(contrast))
        return [OTHER_TISSUE, sharpness] if hue > abs(gap[0]) else [sharpness]
    found, misfit = _best_stain_model(now[_STAIN], before[_STAIN], noise, anomalies[_STAIN])
    # Paler stain raises the colour's sharpness, and only compression lowers it far.
    if gap[1] < -max(_BLURRED / 2, 3 * error[1]):
        colour = _change("sharpness", math.expm1(gap[1]), "colour sharpness")
        return [colour, *found] if gap[1] < -2 * _BLURRED else [*found, colour]
    return found if misfit < 0.7 else [OTHER_COLOURS]


def without_anomalies(gap: Floats, shift: Floats, metric: Floats | None) -> tuple[Floats, float]:
    """Return what no share of anomalous tissue explains of a gap, and the share that leaves least.

    Tumour is darker and denser than what surrounds it, and its share of a slide can be anything.
    """
    along = shift if metric is None else metric @ shift
    share = min(max(float(along @ gap) / max(float(along @ shift), 1e-12), 0), 1)
    return gap - share * shift, share


def is_greyscale(statistics: Floats) -> bool:
    """Say whether the three channels absorb alike."""
    return bool(np.ptp(statistics[LOG_DENSITY]) < 0.03)


def in_words(changes: list[Change]) -> str:
    """Join changes for a sentence."""
    return ", ".join(change.text for change in changes)


def _best_stain_model(
    now: Floats, before: Floats, noise: Floats, anomalies: Floats
) -> tuple[list[Change], float]:
    """The best fault's changes, and the share of the shift's chi-square that it leaves."""
    # Stains add up in density, not in its logarithm, so the fit is to relative changes.
    gap: Floats = np.expm1(now - before)
    # The directions are approximate, more so the larger the shift, and above all for the contrasts.
    slack = np.abs(gap[:WHITE_LEVEL]).max() * np.array([0.03, 0.03, 0.03, 0.1, 0.1, 0.03]) + 0.005
    covariance = noise[_STAIN, _STAIN] + np.diag(slack**2)
    directions = _directions(before)

    def fit(names: list[str], part: slice = _STAIN) -> tuple[Floats, float]:
        design = np.stack([directions[name][part] for name in names])
        precision = np.linalg.inv(covariance[part, part])
        estimator = np.linalg.solve(design @ precision @ design.T, design @ precision)
        metric = precision - precision @ design.T @ estimator
        left, _ = without_anomalies(gap[part], anomalies[part], metric)
        cost = 0 if names in (["haematoxylin"], ["eosin"]) else _COST
        return estimator @ left, float(left @ metric @ left) + cost

    faults = [["haematoxylin", "eosin"], *([name] for name in directions)]
    misfit, names = min((fit(names)[1], names) for names in faults)
    # Densities follow a stain by Beer-Lambert, but how far contrasts do depends on the tissue. So
    # contrasts help to name a fault, and only densities measure it.
    sizes = fit(names, LOG_DENSITY)[0].clip(min=-0.95).tolist()
    ranked = sorted(zip(names, sizes, strict=True), key=lambda pair: -abs(math.log1p(pair[1])))
    whole = float(gap @ np.linalg.solve(covariance, gap))
    return [_named(name, size) for name, size in ranked], misfit / max(whole, 40)


def _directions(before: Floats) -> dict[str, Floats]:
    """How the statistics follow the amount of each stain, and the log of each channel's gain."""
    density = np.exp(before[LOG_DENSITY])
    concentrations = ((density - DENSITY_OFFSET) @ UNMIX)[:2, None].clip(min=0.02)
    haematoxylin, eosin = np.hstack([concentrations * MIX[:2] / density, _FOLLOWING])
    return {"haematoxylin": haematoxylin, "eosin": eosin} | {
        name: np.hstack([-(channels / density), 0, 0, before[WHITE_LEVEL] * np.mean(channels)])
        for name, channels in _CHANNELS.items()
    }


def _named(name: str, size: float) -> Change:
    if name in _CHANNELS:
        return _change("brightness", math.expm1(size), f"{name} brightness".strip())
    return _change(name, size, name, "paler", "darker")


def _change(name: str, by: float, what: str, less: str = "lower", more: str = "higher") -> Change:
    return Change(name, round(by, 3), f"{what} {abs(by):.0%} {less if by < 0 else more}")
