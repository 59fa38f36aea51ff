"""How many of a 16-bit sample's bits a camera used."""

from pcir.errors import ImageError

# No brightfield image is darker than this everywhere, but 14 bits or fewer in 16 always are.
_DARKEST_PEAK = 2**14


def significant_bits(recorded: int | None, peak: int) -> int:
    """Return the depth by which 16-bit samples are scaled, or refuse them if it is not known.

    `recorded` is the depth that the file states, and samples that exceed it were stretched to 16
    bits afterwards. `peak` never sets the scale, which would then differ from patch to patch.
    """
    if recorded and 8 <= recorded < 16 and peak < 2**recorded:
        return recorded
    if peak < _DARKEST_PEAK:
        raise ImageError(
            "its 16-bit samples use 14 bits or fewer, and the file does not record how many, so "
            "their scale would be a guess. Save it with 8 bits a channel, or as OME-TIFF with "
            "SignificantBits"
        )
    return 16
