"""µm a pixel, of slides and models. A wrong value spoils every score, so none is ever guessed."""

import logging
import math

from pcir.bundle import Bundle
from pcir.errors import InputError

log = logging.getLogger(__name__)

FINEST = 0.05
COARSEST = 50
# A 1.25× objective gives 8. Beyond that lie printers' defaults: 72 dots an inch is 353.
COARSEST_SCAN = 10


def check_mpp(mpp: float | None, option: str) -> None:
    if mpp is not None and not FINEST <= mpp <= COARSEST:
        raise InputError(
            f"{option} is {mpp:g}. Give µm a pixel, from {FINEST} to {COARSEST}: "
            "a 40× scan has about 0.25, and a 20× scan 0.5."
        )


def model_mpp(bundle: Bundle, given: float | None) -> float:
    """Of the model's own input, so that a tile spans `input_size` times this many µm."""
    check_mpp(given, "--model-mpp")
    recorded = bundle.metadata.mpp
    if given is not None:
        _warn_if_overruled(str(bundle.path), recorded, given, "--model-mpp")
        return given
    if recorded is not None and FINEST <= recorded <= COARSEST:
        return recorded
    raise InputError(
        f"{bundle.path} {_fault(recorded)}. Give --model-mpp: the width of a training patch in "
        f"µm, divided by the model's {bundle.metadata.input_size} pixels."
    )


def slide_mpp(
    path: str, recorded: tuple[str | None, str | None], given: float | None
) -> tuple[float, float]:
    """Across and down, at full resolution."""
    across, down = map(_number, recorded)
    if given is not None:
        _warn_if_overruled(path, across, given, "--slide-mpp")
        return given, given
    return _credible(path, across), _credible(path, down)


def _credible(path: str, mpp: float | None) -> float:
    if mpp is None or not FINEST <= mpp <= COARSEST_SCAN:
        raise InputError(f"{path} {_fault(mpp)}. Give its µm a pixel with --slide-mpp.")
    return mpp


def _fault(mpp: float | None) -> str:
    if mpp is None:
        return "does not record its resolution"
    return f"records {mpp:g} µm a pixel, which is not credible"


def _number(text: str | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:
        return None


def _warn_if_overruled(item: str, recorded: float | None, given: float, option: str) -> None:
    if recorded is not None and not math.isclose(recorded, given, rel_tol=0.02):
        log.warning("%s records %g µm a pixel. Using %s %g.", item, recorded, option, given)
