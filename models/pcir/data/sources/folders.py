"""An array file, or a folder of images or arrays, whose subfolders name sites and labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pcir.data.conventions import quoted
from pcir.data.dataset import Dataset, Row, describe_skipped
from pcir.data.files import Limits, Listing, Parts, as_utf8, image_in, list_folder, walk
from pcir.data.labels import Labels
from pcir.data.layouts import Sites, read_layout
from pcir.data.scale import TILES_RECORD, row_maker
from pcir.data.sources.arrays import ArrayFile
from pcir.data.sources.table import PROVENANCE
from pcir.data.urls import Location
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import ImageSource, read_image
from pcir.imaging.formats import FORMAT_NAMES, USE_SLIDE_SCORING

_MASK_WORD = re.compile(
    r"mask(?!ed)|(?<!un)label|ground[ _-]?truth|segmentation|annotation|"
    r"(?<![a-z])(?:ann|anno|annot|gt|lbl|msk|seg|segmap|target|binary)s?(?![a-z])"
)
_MASK_ARRAYS = re.compile(r"(?i)(mask|label|\bgt|_gt)s?(\.\w+$|/)")
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet")


def open_files(
    given: Location, layout: str | None, labels: Labels | None, sites: Sites, limits: Limits
) -> Dataset:
    """Open an array file, or a folder by `layout`, such as "site/label", or else by its names."""
    root, listings = given, walk(given, limits)
    if not given.is_dir():
        root, listings = given.parent, iter([((), Listing(list, arrays=[given.name]))])
    absolute, make = root.absolute(), row_maker(limits)
    # The patches' names are not kept, as there may be millions. Each of their folders' masks are.
    masks: dict[Parts, set[str]] = {}
    counts, skipped, unread, array_names = Counter[Parts](), Counter[str](), [], []
    for parts, listing in listings:
        if len(images := listing["images"]) > len(own := _masks(absolute, parts, images)):
            masks[parts], counts[parts] = own, len(images) - len(own)
        array_names += [(parts, n, bool(images or listing["folders"])) for n in listing["arrays"]]
        others = set(listing["others"]) - {TILES_RECORD}
        tables = (name for name in sorted(others) if name.casefold().endswith(_TABLES))
        unread += [name for name in tables if name + PROVENANCE not in others]
        unread += ["/".join([*parts, min(own)])] if own else []  # A mask may mark tumour.
        passed = {"masks": own, "whole slides": listing["slides"], "other files": others}
        skipped += {reason: len(names) for reason, names in passed.items()}
    arrays: dict[Parts, list[ArrayFile]] = defaultdict(list)
    cause = ""
    for parts, name, has_company in array_names:
        try:
            if masks and has_company:  # It is more likely their features or a copy than patches.
                raise InputError(f"{as_utf8(name)} is beside images")
            file = ArrayFile(root.joinpath(*parts, name), limits, labels=bool(labels))
            if len(array_names) == 1 or not _MASK_ARRAYS.search("/".join([*parts, name])):
                arrays[parts].append(file)
                counts[parts] += len(file)
                continue
            skipped["masks"] += len(file)
        except InputError as error:
            cause = cause or str(error)
            skipped[f"array files ({cause.rstrip('.')})"] += 1
        unread.append(name)
    files = [file for files in arrays.values() for file in files]
    limits.check_count(count := counts.total(), "patches", root)
    if skipped["whole slides"] and not count:
        raise InputError(f"{root} holds whole slides, and no patches. {USE_SLIDE_SCORING}.")
    if not count:
        held = "only masks" if skipped["masks"] else f"no {FORMAT_NAMES} files"
        raise InputError(cause or f"{root} holds {held}. Give a folder of patches, or a table.")
    found = read_layout(root, counts, layout, labels, sites)
    if labels:
        classes = {word: f.path for f in files for words in f.classes.values() for word in words}
        labels.check_found([*found.classes, *classes], given)
        for word, path in classes.items():
            labels.parse(word, f"{path}: ")
        if found.unread:  # They may be patients, whom a split must keep whole.
            raise InputError(found.unread)

    def rows() -> Iterator[Row]:
        for parts, facts in found.facts.items():
            for file in arrays.get(parts, ()):
                yield from file.rows(as_utf8("/".join((*parts, file.path.name))), facts, labels)
            names = list_folder(absolute.joinpath(*parts), limits) if parts in masks else {}
            for name in names.get("images", ()):
                if name not in masks[parts]:
                    path = "/".join((*parts, name))
                    yield make(as_utf8(path), image_in(absolute, path), facts)

    title = f"{given}: an array file of {count:,} patches"
    if given is root:
        title = f"{root}: a folder of {count:,} image{'s' * (count != 1)}"
        title += f", read as {'/'.join([*found.levels, 'image'])}"
    description = "; ".join([title, *found.notes, *describe_skipped(skipped)])
    if unread := [*map(as_utf8, unread), *(name for file in files for name in file.unread)]:
        found.doubt = found.doubt or (
            f"{quoted(unread, 3)} in {given} was not read, and could hold them. Give a table of "
            'paths and labels as DATA, or call an array of labels "labels".'
        )
    sources = tuple(file.path for file in files)
    return Dataset(description, rows, dict(skipped), absolute, sources, count, found.doubt)


def _masks(root: Location, parts: Parts, names: Sequence[str]) -> set[str]:
    """Return those of one folder's images that are segmentation masks.

    They have a word such as "mask" in their path, or a twin with another ending. As tissue may be
    named so too, a few of the files that are named alike must also look like masks.
    """
    in_mask_folder = _MASK_WORD.search("/".join(parts).casefold())
    stems = Counter(name.rpartition(".")[0] for name in names)
    suspects: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for name in names:
        stem, _, suffix = name.rpartition(".")
        words, (base, _, tag) = _MASK_WORD.findall(stem.casefold()), stem.rpartition("_")
        tag = tag if tag.isalpha() and base in stems else ""
        if (is_named := bool(words or in_mask_folder)) or tag or stems[stem] > 1:
            suspects[is_named, " ".join([*words, tag, suffix])].append(name)
    folder, masks = root.joinpath(*parts), set()
    for (is_named, _), alike in suspects.items():
        if all(_is_mask(image_in(folder, n), is_named) for n in alike[:: len(alike) // 6 + 1]):
            masks.update(alike)
    return masks


def _is_mask(image: ImageSource, is_named: bool) -> bool:
    try:
        pixels = read_image(image)
    except ImageError as error:  # A mask may hold its objects' numbers, in 16 or 32 bits.
        return is_named and "scale would be a guess" in str(error)
    step = max(1, max(pixels.shape) // 256)
    colours = pixels[::step, ::step].astype(np.int32) @ [1 << 16, 1 << 8, 1]
    # JPEG blurs a mask's edges into many colours, but most of its pixels keep a few.
    most, share = (64, 0.6) if is_named else (16, 0.9)
    if is_named and not np.ptp(pixels[::step, ::step], axis=2).any():
        # Grey tissue has few values too. A mask has fewer, or is flat within each of its objects.
        most = 16 if 2 * (colours[1:] == colours[:-1]).sum() < colours.size else 256
    _, counts = np.unique(colours, return_counts=True)
    return bool(np.sort(counts)[-most:].sum() >= share * counts.sum())
