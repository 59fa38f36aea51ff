"""Telling segmentation masks from the patches that they lie beside."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from pcir.errors import ImageError
from pcir.imaging.decode import ImageSource, read_image

_MASK_WORD = re.compile(
    r"mask(?!ed)|(?<!un)label|ground[ _-]?truth|segmentation|annotation|"
    r"(?<![a-z])(?:ann|anno|annot|gt|lbl|msk|seg|segmap|target|binary)s?(?![a-z])"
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
    suspects: dict[tuple[bool, tuple[str, ...]], list[str]] = defaultdict(list)
    for name in names:
        stem, _, suffix = name.rpartition(".")
        words = _MASK_WORD.findall(stem.casefold())
        tagged = re.fullmatch(r"(.+)[._ -]([^\W\d_]+)", stem)
        tag = tagged[2] if tagged and tagged[1] in stems else ""
        is_named = bool(words) or in_mask_folder
        if is_named or tag or stems[stem] > 1:
            suspects[is_named, (*words, tag, suffix)].append(name)
    return {
        name
        for (is_named, _), alike in suspects.items()
        if all(_is_mask(locate(one), is_named) for one in alike[:: -(-len(alike) // _SAMPLE)])
        for name in alike
    }


def _is_mask(image: ImageSource, is_named: bool) -> bool:
    try:
        pixels = read_image(image)
    except ImageError as error:
        return is_named and "scale would be a guess" in str(error)  # Instance ids in 32 bits.
    step = max(1, max(pixels.shape) // 256)
    colours = pixels[::step, ::step].astype(np.int32) @ [1 << 16, 1 << 8, 1]
    # JPEG blurs a mask's edges into many colours, but most of its pixels keep a few.
    most, share = (64, 0.6) if is_named else (16, 0.9)
    if is_named and not np.ptp(pixels[::step, ::step], axis=2).any():
        # Grey tissue has few values too. A mask has fewer, or is flat within each of its objects.
        most = 16 if 2 * (colours[1:] == colours[:-1]).sum() < colours.size else 256
    _, counts = np.unique(colours, return_counts=True)
    return bool(np.sort(counts)[-most:].sum() >= share * counts.sum())
