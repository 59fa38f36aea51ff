"""A folder of images or array files, whose subfolders may name their site, label and so on."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from pcir.data.conventions import quoted
from pcir.data.dataset import Dataset, Row, describe_skipped
from pcir.data.files import Limits, as_utf8, image_in
from pcir.data.labels import Labels
from pcir.data.layouts import FolderFacts, read_layout
from pcir.data.listing import Parts, list_folder, walk
from pcir.data.scale import TILES_RECORD, TileRecords
from pcir.data.sources.arrays import ArrayFile, open_arrays
from pcir.data.sources.masks import find_masks
from pcir.data.sources.table import PROVENANCE
from pcir.data.urls import Location
from pcir.errors import InputError
from pcir.imaging.formats import FORMAT_NAMES

_MASK_FILE = re.compile(r"(?i)(mask|label|\bgt|_gt)s?(\.\w+$|/)")
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet")


@dataclass
class _Tree:
    """What a walk found. The names of images are not kept, as there may be millions."""

    images: dict[Parts, int] = field(default_factory=dict)
    masks: dict[Parts, set[str]] = field(default_factory=dict)
    arrays: dict[Parts, list[ArrayFile]] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    unread: list[str] = field(default_factory=list)  # Tables and arrays that could hold labels.


def open_folder(
    root: Location,
    layout: str | None,
    labels: Labels | None,
    sites: Collection[str],
    limits: Limits,
) -> Dataset:
    """Open a folder by `layout`, such as "site/slide/label", or else by its folders' names."""
    absolute = root.absolute()
    tree = _read_tree(root, limits, labels=bool(labels))
    found = read_layout(root, sorted({*tree.images, *tree.arrays}), layout, labels, sites)
    files = [file for parts in tree.arrays for file in tree.arrays[parts]]
    if labels:
        in_files = () if "label" in found.levels else _checked_classes(files, labels)
        labels.check_found([*found.classes, *in_files], root)
        if found.unread:  # They may be patients, whom a split must keep whole.
            raise InputError(found.unread)
    tiles = TileRecords(limits)

    def rows() -> Iterator[Row]:
        for parts, facts in found.facts.items():
            for file in tree.arrays.get(parts, ()):
                name = as_utf8("/".join((*parts, file.path.name)))
                yield from _array_rows(
                    name, file, facts, None if "label" in found.levels else labels
                )
            listing = list_folder(absolute.joinpath(*parts), limits)
            like = facts._replace(slide=facts.slide or facts.patient)
            for name in listing.images if parts in tree.images else ():
                if name not in tree.masks[parts]:
                    image = image_in(absolute, path := "/".join((*parts, name)))
                    mpp = tiles.mpp_of(image)
                    yield Row(as_utf8(path), image, *like, mpp, is_tile=mpp is not None)

    count = sum(tree.images.values()) + sum(map(len, files))
    description = [
        f"{root}: a folder of {count:,} {'image' if count == 1 else 'images'}, "
        f"read as {'/'.join([*found.levels, 'image'])}",
        *found.notes,
        *describe_skipped(tree.skipped),
    ]
    unread = [*map(as_utf8, tree.unread), *(name for file in files for name in file.unread)]
    doubt = found.doubt or _doubt(unread, root)
    sources = tuple(file.path for file in files)
    skipped = dict(+tree.skipped)
    return Dataset("; ".join(description), rows, skipped, absolute, sources, count, doubt)


def open_array_file(path: Location, labels: Labels | None, limits: Limits) -> Dataset:
    """Open one HDF5, .npy or .npz file of patches."""
    file = open_arrays(path, limits, labels=bool(labels))
    if labels:
        labels.check_found(_checked_classes([file], labels), path)
    rows = partial(_array_rows, as_utf8(path.name), file, FolderFacts(), labels)
    with_labels = ", with labels" if any(file.classes.values()) else ""
    description = f"{path}: an array file of {len(file):,} patches{with_labels}"
    doubt = _doubt(file.unread, path)
    return Dataset(description, rows, {}, file.path.parent, (file.path,), len(file), doubt)


def _doubt(unread: Sequence[str], data: Location) -> str | None:
    if not unread:
        return None
    return (
        f"{quoted(unread, 3)} in {data} was not read, and could hold them. Give a table itself as "
        'DATA, and call an array of labels "labels".'
    )


def _read_tree(root: Location, limits: Limits, *, labels: bool) -> _Tree:
    tree = _Tree()
    array_files: list[tuple[Parts, str, bool]] = []
    slide = None
    for parts, listing in walk(root, limits):
        folder = root.absolute().joinpath(*parts)
        masks = find_masks(parts, listing.images, partial(image_in, folder))
        if len(listing.images) > len(masks):
            tree.images[parts], tree.masks[parts] = len(listing.images) - len(masks), masks
        is_alone = not (listing.images or listing.folders)
        array_files += [(parts, name, is_alone) for name in listing.arrays]
        slide = slide or next(iter(listing.slides), None)
        tables = (name for name in listing.others if name.casefold().endswith(_TABLES))
        tree.unread += [name for name in tables if name + PROVENANCE not in listing.others]
        others = sum(name != TILES_RECORD for name in listing.others)
        tree.skipped.update(
            {"masks": len(masks), "whole slides": len(listing.slides), "other files": others}
        )
    cause = None
    for parts, name, is_alone in array_files:
        # Among images, an array is more likely their features or a copy than further patches.
        if tree.images and not is_alone:
            tree.skipped["array files beside images"] += 1
            tree.unread.append(name)
            continue
        try:
            file = open_arrays(root.joinpath(*parts, name), limits, labels=labels)
        except InputError as error:
            cause = cause or error
            tree.skipped[f"array files without readable patches ({str(cause).rstrip('.')})"] += 1
            tree.unread.append(name)
            continue
        if len(array_files) > 1 and _MASK_FILE.search("/".join([*parts, name])):
            tree.skipped["masks"] += len(file)
        else:
            tree.arrays.setdefault(parts, []).append(file)
    patches = sum(len(file) for files in tree.arrays.values() for file in files)
    limits.check_count(patches + sum(tree.images.values()), "patches", root)
    if tree.images or tree.arrays:
        return tree
    if slide:
        raise InputError(
            f"{root} holds whole slides, such as {slide}. Use `pcir slide`, or `pcir tile` first."
        )
    held = "only masks" if tree.skipped["masks"] else f"no {FORMAT_NAMES} files"
    raise cause or InputError(f"{root} holds {held}. Give a folder of patches, or a manifest file.")


def _array_rows(
    name: str, file: ArrayFile, facts: FolderFacts, labels: Labels | None
) -> Iterator[Row]:
    slide = facts.slide or (as_utf8(file.path.stem) if file.is_slide else facts.patient)
    for suffix, image, word, split in file.patches():
        yield Row(
            name + suffix,
            image,
            facts.site,
            labels.parse(word) if labels else facts.label,
            slide,
            facts.patient,
            facts.split or split,
            is_tile=file.is_slide,
        )


def _checked_classes(files: list[ArrayFile], labels: Labels) -> set[str]:
    classes: set[str] = set()
    for file in files:
        classes.update(*file.classes.values())
        try:
            for word in sorted(classes):
                labels.parse(word)
        except InputError as error:
            raise InputError(f"{file.path}: {error}") from None
    return classes
