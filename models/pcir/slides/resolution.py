"""The µm per pixel of slides and models. A wrong value spoils every score, so none is guessed."""

import math

from pcir.bundle import Bundle
from pcir.errors import InputError

Mpp = tuple[float, float]  # Across and down. Zero where a file records none.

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


def is_credible(mpp: Mpp) -> bool:
    """Tell whether a file's resolution could be a scanner's."""
    return all(FINEST <= along <= COARSEST_SCAN for along in mpp)


def model_mpp(bundle: Bundle, given: float | None, *, force: bool = False) -> float:
    """Return the µm per pixel of the model's input: `given`, or else the bundle's."""
    check_mpp(given, "--model-mpp")
    recorded = bundle.metadata.mpp
    if recorded is not None and FINEST <= recorded <= COARSEST:
        if given and not force and not math.isclose(recorded, given, rel_tol=0.1):
            raise InputError(
                f"{bundle.path} was trained at {recorded:g} µm per pixel, and its scores would be "
                f"wrong at --model-mpp {given:g}. Leave that out, or give --force."
            )
        return given or recorded
    if given is None:
        raise InputError(
            f"{bundle.path} {_fault(recorded)}. Give --model-mpp: the width of a training patch "
            f"in µm, divided by the model's {bundle.metadata.input_size} pixels."
        )
    return given


def slide_mpp(path: str, recorded: Mpp, given: float | None, default: float | None) -> Mpp:
    """Return the µm per pixel that is `given`, or that a file records, or else `default`."""
    if not given and is_credible(recorded):
        return recorded
    if not (mpp := given or default):
        raise InputError(
            f"{path} {_fault(recorded[0])}. Give its µm per pixel with --slide-mpp, or in a slide "
            'manifest\'s column "mpp".'
        )
    return mpp, mpp


def _fault(mpp: float | None) -> str:
    if not mpp:
        return "does not record its resolution"
    return f"records {mpp:g} µm per pixel, which is not credible"
