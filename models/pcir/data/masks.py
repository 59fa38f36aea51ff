"""Telling segmentation masks from the patches that they lie beside."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from pcir.errors import ImageError
from pcir.imaging.decode import ImageSource, read_image

_MASK_WORD = re.compile(
    r"(?<![a-z])(masks?|labels?|labell?ed|labelmaps?|annos?|annotations?|gts?|ground[ _-]?truths?|"
    r"segs?|segmentations?)(?![a-z])"
)
_SAMPLE = 6


def find_masks(
    folders: Sequence[str], names: Sequence[str], locate: Callable[[str], ImageSource]
) -> set[str]:
    """Return those of one folder's image files that are masks.

    Names only raise the suspicion: a word such as "mask", or a twin with another suffix. Files
    that are named alike are masks if a sample of them has no tissue's range of colours.

    Args:
        folders: The names of the folders from DATA's top down to this one.
        names: The image files.
        locate: Gives the image of a name.
    """
    in_mask_folder = any(_MASK_WORD.search(folder.casefold()) for folder in folders)
    stems = Counter(name.rpartition(".")[0] for name in names)
    suspects: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
    for name in names:
        stem, _, suffix = name.rpartition(".")
        word = _MASK_WORD.search(stem.casefold())
        tagged = re.fullmatch(r"(.+)[._ -]([^\W\d_]+)", stem)
        if word or in_mask_folder:
            suspects[True, word[0] if word else "", suffix].append(name)
        elif tagged and tagged[1] in stems:
            suspects[False, tagged[2], suffix].append(name)
        elif stems[stem] > 1:
            suspects[False, "", suffix].append(name)
    return {
        name
        for (is_named, _, _), alike in suspects.items()
        if all(_is_mask(locate(one), is_named) for one in alike[:: -(-len(alike) // _SAMPLE)])
        for name in alike
    }


def _is_mask(image: ImageSource, is_named: bool) -> bool:
    try:
        pixels = read_image(image)
    except ImageError as error:
        return is_named and "scale would be a guess" in str(error)  # Instance ids in 32 bits.
    step = max(1, max(pixels.shape) // 256)
    pixels = pixels[::step, ::step].astype(np.int32)
    if is_named and not np.ptp(pixels, axis=2).any():
        return True
    # JPEG blurs a mask's edges into many colours, but most of its pixels keep a few.
    _, counts = np.unique(pixels @ [1 << 16, 1 << 8, 1], return_counts=True)
    colours, share = (64, 0.6) if is_named else (16, 0.9)
    return bool(np.sort(counts)[-colours:].sum() >= share * counts.sum())
