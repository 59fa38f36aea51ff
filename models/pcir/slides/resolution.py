"""The µm per pixel of slides and models. A wrong value spoils every score, so none is guessed."""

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
    """Refuse a value of `option` that cannot be µm per pixel."""
    if mpp is not None and not FINEST <= mpp <= COARSEST:
        raise InputError(
            f"{option} is {mpp:g}. Give µm per pixel, from {FINEST} to {COARSEST}: "
            "a 40× scan has about 0.25, and a 20× scan 0.5."
        )


def model_mpp(bundle: Bundle, given: float | None) -> float:
    """Return the µm per pixel of the model's input: `given`, or else the bundle's."""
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
    path: str, recorded: tuple[float | None, float | None], default: float | None
) -> tuple[float, float]:
    """Return the µm per pixel that a file records, across and down, or else `default`."""
    across, down = recorded
    if across and down and min(across, down) >= FINEST and max(across, down) <= COARSEST_SCAN:
        return across, down
    if default is None:
        raise InputError(
            f"{path} {_fault(across)}. Give its µm per pixel with --slide-mpp, or in a slide "
            'manifest\'s column "mpp".'
        )
    return default, default


def _fault(mpp: float | None) -> str:
    if mpp is None:
        return "does not record its resolution"
    return f"records {mpp:g} µm per pixel, which is not credible"


def _warn_if_overruled(item: str, recorded: float | None, given: float, option: str) -> None:
    if recorded is not None and not math.isclose(recorded, given, rel_tol=0.02):
        log.warning("%s records %g µm per pixel. Using %s %g.", item, recorded, option, given)
