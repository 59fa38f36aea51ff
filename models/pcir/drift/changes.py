"""Turns a shift in the stain and focus statistics into words that a laboratory can act on.

Each fault has a model of what it does to the statistics. The fault that explains the shift best,
beside any share of anomalous tissue, is the one named, and its fitted size is the amount.
"""

import math
from collections.abc import Iterator

import numpy as np

from pcir.drift.features import Floats
from pcir.drift.report import Change
from pcir.imaging.stain import MIX, UNMIX
from pcir.imaging.tissue import BLUE_CONTRAST, DENSITY_OFFSET, LOG_DENSITY, SHARPNESS, WHITE_LEVEL

GREYSCALE = Change("colour", None, "greyscale")
SWAPPED = Change("colour", None, "red and blue channels swapped")
OTHER_COLOURS = Change("colour", None, "colours that no change of stain explains")
OTHER_TISSUE = Change("tissue", None, "tissue unlike the calibration's")

_STAIN = slice(0, WHITE_LEVEL + 1)  # The statistics that the models predict.
_FACTORS = np.geomspace(0.15, 3, 241)
_PAIRS = np.stack(np.meshgrid(_FACTORS[::8], _FACTORS[::8]), axis=-1).reshape(-1, 2)
_GAINS = np.concatenate([np.linspace(0.5, 0.96, 47), np.linspace(1.04, 1.3, 27)])
_CHANNELS = {"red": [1, 0, 0], "green": [0, 1, 0], "blue": [0, 0, 1], "": [1, 1, 1]}
# How the log contrasts in red and green, and the white level, follow the log of each stain.
_FOLLOWING = np.array([[1.0, 0.5, -0.02], [0.05, 0.6, -0.01]])
_COST = 3  # In chi-square, by which both stains, or the lamp, must beat one stain as the cause.
_BLURRED = 0.12  # Stain moves the log sharpness by less than this.


def describe(
    now: Floats, before: Floats, noise: Floats, anomalies: Floats, flagged: float
) -> list[Change]:
    """Name what moved, the best lead first.

    Args:
        now, before: Mean statistics of the traffic and of the reference.
        noise: The covariance of their difference, if nothing had moved.
        anomalies: What wholly anomalous tissue adds to the statistics.
        flagged: The share of the traffic that is flagged, which bounds its anomalous share.
    """
    anomalies = anomalies * min(1, 0.1 + 3 * flagged)
    if is_greyscale(now) and not is_greyscale(before):
        return [GREYSCALE]
    gap = now[SHARPNESS] - before[SHARPNESS]
    error = np.sqrt(noise.diagonal()[SHARPNESS])
    if abs(gap[0]) > max(_BLURRED, 3 * error[0]):  # Blur moves every other statistic too.
        sharpness = _change("sharpness", math.expm1(gap[0]), "sharpness", "lower", "higher")
        # Focus leaves the hue alone, and stain the sharpness. Another tissue moves both.
        return [OTHER_TISSUE, sharpness] if _hue_shift(now - before) > abs(gap[0]) else [sharpness]
    found, misfit = _best_stain_model(now[_STAIN], before[_STAIN], noise, anomalies[_STAIN])
    # Paler stain raises the colour's sharpness, and only compression lowers it far.
    if gap[1] < -max(_BLURRED / 2, 3 * error[1]):
        colour = _change("sharpness", math.expm1(gap[1]), "colour sharpness", "lower", "higher")
        return [colour, *found] if gap[1] < -2 * _BLURRED else [*found, colour]
    return found if misfit < 0.7 else [OTHER_COLOURS]


def is_greyscale(statistics: Floats) -> bool:
    """Say whether the three channels absorb alike."""
    return bool(np.ptp(statistics[LOG_DENSITY]) < 0.03)


def in_words(changes: list[Change]) -> str:
    """Join changes for a sentence."""
    return ", ".join(change.text for change in changes)


def _hue_shift(gap: Floats) -> float:
    """How differently the channels have moved, in density or, after format 1, in contrast."""
    contrast = gap[BLUE_CONTRAST] if len(gap) > BLUE_CONTRAST else 0
    return float(max(np.ptp(gap[LOG_DENSITY]), abs(contrast)))


def _best_stain_model(
    now: Floats, before: Floats, noise: Floats, anomalies: Floats
) -> tuple[list[Change], float]:
    """The best model's changes, and the share of the shift's chi-square that it leaves."""
    gap = now - before
    # The models are approximate, more so the larger the shift, and above all for the contrasts.
    size = np.abs(gap[:WHITE_LEVEL]).max()
    slack = size * np.array([0.03, 0.03, 0.03, 0.1, 0.1, 0.03]) + 0.005
    covariance = noise[_STAIN, _STAIN] + np.diag(slack**2)

    def chi_square(left: Floats, part: slice = _STAIN) -> Floats:
        """Measure what is left of a gap once some share of anomalous tissue has explained it."""
        left, shift = left[..., part], anomalies[part]
        precision = np.linalg.inv(covariance[part, part])
        shares = left @ precision @ shift / max(float(shift @ precision @ shift), 1e-12)
        left = left - shares.clip(0, 1)[..., None] * shift
        return np.asarray(np.vecdot(left @ precision, left))

    fits = []
    for names, sizes, predicted in _models(before):
        cost = 0 if names in (["haematoxylin"], ["eosin"]) else _COST
        fits.append((chi_square(gap - predicted).min() + cost, names, sizes, predicted))
    misfit, names, sizes, predicted = min(fits, key=lambda fit: fit[0])
    # Densities follow a stain by Beer-Lambert, but how far contrasts do depends on the tissue. So
    # contrasts help to name a fault, and only densities measure it.
    factors = sizes[chi_square(gap - predicted, LOG_DENSITY).argmin()].tolist()
    ranked = sorted(zip(names, factors, strict=True), key=lambda pair: -abs(math.log(pair[1])))
    changes = [_named(name, factor - 1) for name, factor in ranked]
    return changes, float(misfit / max(float(chi_square(gap)), 40))


def _models(before: Floats) -> Iterator[tuple[list[str], Floats, Floats]]:
    """For each fault: what it changes, a grid of factors, and the gap that each would make."""
    density = np.exp(before[LOG_DENSITY])
    concentrations = ((density - DENSITY_OFFSET) @ UNMIX)[:2].clip(min=0.02)

    def log_gap(added: Floats) -> Floats:
        return np.asarray(np.log((density + added).clip(min=DENSITY_OFFSET) / density))

    def restained(factors: Floats) -> Floats:
        added = (factors - 1) * concentrations @ MIX[:2]
        return np.hstack([log_gap(added), np.log(factors) @ _FOLLOWING])

    unchanged, factors = np.ones_like(_FACTORS), _FACTORS[:, None]
    yield ["haematoxylin"], factors, restained(np.stack([_FACTORS, unchanged], axis=1))
    yield ["eosin"], factors, restained(np.stack([unchanged, _FACTORS], axis=1))
    yield ["haematoxylin", "eosin"], _PAIRS, restained(_PAIRS)
    gains = _GAINS[:, None]
    for name, channels in _CHANNELS.items():
        white = (gains - 1) * before[WHITE_LEVEL] * np.mean(channels)
        densities = log_gap(-np.log(gains) * channels)
        yield [name], gains, np.hstack([densities, np.zeros((len(gains), 2)), white])


def _named(name: str, amount: float) -> Change:
    if name in _CHANNELS:
        return _change("brightness", amount, f"{name} brightness".strip(), "lower", "higher")
    return _change(name, amount, name, "paler", "darker")


def _change(name: str, amount: float, subject: str, less: str, more: str) -> Change:
    text = f"{subject} {abs(amount):.0%} {less if amount < 0 else more}"
    return Change(name, round(amount, 3), text)
