"""A folder of images or array files, whose subfolders may name their site, label and so on."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pcir.data.arrays import ARRAY_SUFFIXES, ArrayFile, open_arrays
from pcir.data.dataset import Dataset, Row, describe_skipped, site_name, split_name
from pcir.data.files import DEFAULT_LIMITS, Limits, image_in
from pcir.data.labels import Labels, quoted
from pcir.data.layouts import Layout, Parts, given_layout, guess_layout
from pcir.data.masks import find_masks, is_mask_file
from pcir.data.scale import TILES_RECORD, TileRecords
from pcir.data.urls import Location, Url
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, SLIDE_SUFFIXES
from pcir.imaging.formats import FORMAT_NAMES

MAX_DEPTH = 64
MAX_LINKS_TO_A_FOLDER = 100
_SYSTEM_NAMES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet")
_USUAL_LABELS = Labels()


@dataclass
class _Listing:
    folders: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    slides: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


@dataclass
class _Tree:
    """What a walk found. The names of images are not kept, as there may be millions."""

    images: dict[Parts, int] = field(default_factory=dict)
    masks: dict[Parts, set[str]] = field(default_factory=dict)
    arrays: dict[Parts, list[ArrayFile]] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    tables: list[str] = field(default_factory=list)  # At the top, where a manifest would be.


def open_folder(
    root: Location,
    layout: str | None,
    labels: Labels | None = _USUAL_LABELS,
    limits: Limits = DEFAULT_LIMITS,
) -> Dataset:
    """Open a folder by `layout`, such as "site/slide/label", or else by its folders' names."""
    absolute = root.absolute()
    tree = _read_tree(root, limits, labels=bool(labels))
    folders = sorted({*tree.images, *tree.arrays})
    found = (
        guess_layout(root, folders, labels)
        if layout is None
        else given_layout(root, folders, layout, labels)
    )
    templates = {parts: _template(root, parts, found) for parts in folders}
    files = [file for parts in tree.arrays for file in tree.arrays[parts]]
    if found.labels:
        classes = {names["label"] for names in found.names.values() if "label" in names}
        classes = classes or _checked_classes(files, found.labels)
        found.labels.check_found(classes, root)
    tiles = TileRecords(limits)

    def rows() -> Iterator[Row]:
        for parts, like in templates.items():
            for file in tree.arrays.get(parts, ()):
                name = _as_utf8("/".join((*parts, file.path.name)))
                has_label = "label" in found.names[parts]
                yield from _array_rows(name, file, like, None if has_label else found.labels)
            listing = _list(absolute.joinpath(*parts), limits)
            facts = like.site, like.label, like.slide, like.patient, like.split
            for name in listing.images if parts in tree.images else ():
                if name not in tree.masks[parts]:
                    image = image_in(absolute, path := "/".join((*parts, name)))
                    yield Row(_as_utf8(path), image, *facts, tiles.mpp_of(image))

    count = sum(tree.images.values()) + sum(map(len, files))
    description = [
        f"{root}: a folder of {count:,} {'image' if count == 1 else 'images'}, "
        f"read as {'/'.join([*found.levels, 'image'])}",
        *_describe_levels(found, templates, is_guess=layout is None),
    ]
    if labels and tree.tables:
        tables = quoted(map(_as_utf8, tree.tables), 3)
        description.append(f"not read: {tables} (to use a table's labels, give it as DATA)")
    description += describe_skipped(tree.skipped)
    sources = tuple(file.path for file in files)
    return Dataset("; ".join(description), rows, dict(+tree.skipped), absolute, sources, count)


def open_array_file(path: Location, labels: Labels | None, limits: Limits) -> Dataset:
    """Open one HDF5, .npy or .npz file of patches."""
    file = open_arrays(path, limits, labels=bool(labels))
    if labels:
        labels.check_found(_checked_classes([file], labels), path)
    rows = partial(_array_rows, _as_utf8(path.name), file, Row("", b""), labels)
    with_labels = ", with labels" if any(file.classes.values()) else ""
    description = f"{path}: an array file of {len(file):,} patches{with_labels}"
    return Dataset(description, rows, root=file.path.parent, files=(file.path,), size=len(file))


def count_images(root: Path) -> int:
    """Count the image files under a folder, which need not exist."""
    walk = _walk(root, DEFAULT_LIMITS) if root.is_dir() else ()
    return sum(len(listing.images) for _, listing in walk)


def _read_tree(root: Location, limits: Limits, *, labels: bool) -> _Tree:
    tree = _Tree()
    array_files: list[tuple[Parts, str, bool]] = []
    slide = None
    for parts, listing in _walk(root, limits):
        folder = root.absolute().joinpath(*parts)
        masks = find_masks(parts, listing.images, partial(image_in, folder))
        if len(listing.images) > len(masks):
            tree.images[parts], tree.masks[parts] = len(listing.images) - len(masks), masks
        is_alone = not (listing.images or listing.folders)
        array_files += [(parts, name, is_alone) for name in listing.arrays]
        slide = slide or next(iter(listing.slides), None)
        if not parts:
            tree.tables = [name for name in listing.others if name.casefold().endswith(_TABLES)]
        others = sum(name != TILES_RECORD for name in listing.others)
        tree.skipped.update(
            {"masks": len(masks), "whole slides": len(listing.slides), "other files": others}
        )
    cause = None
    for parts, name, is_alone in array_files:
        # Among images, an array is more likely their features or a copy than further patches.
        if tree.images and not is_alone:
            tree.skipped["array files beside images"] += 1
            continue
        try:
            file = open_arrays(root.joinpath(*parts, name), limits, labels=labels)
        except InputError as error:
            cause = cause or error
            tree.skipped[f"array files without readable patches ({str(cause).rstrip('.')})"] += 1
            continue
        _, first, _, _ = next(file.patches())
        if len(array_files) > 1 and is_mask_file(parts, name, first):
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


def _walk(root: Location, limits: Limits) -> Iterator[tuple[Parts, _Listing]]:
    """List every folder in sorted order, following links but not in a circle."""
    waiting: list[tuple[Parts, tuple[Location, ...]]] = [((), ())]
    visits: Counter[Location] = Counter()
    entries = 0
    while waiting:
        parts, above = waiting.pop()
        folder = root.joinpath(*parts)
        if (real := folder.resolve()) in above:
            continue
        visits[real] += 1
        if len(parts) > MAX_DEPTH:
            raise InputError(f"{root} has folders nested over the limit of {MAX_DEPTH} deep.")
        if visits[real] > MAX_LINKS_TO_A_FOLDER:
            raise InputError(
                f"{root}: links lead to {real} by over the limit of {MAX_LINKS_TO_A_FOLDER:,} ways."
            )
        listing = _list(folder, limits)
        entries += sum(map(len, vars(listing).values()))
        limits.check_count(entries // 2, "files", root)  # Each patch may have a mask or a folder.
        yield parts, listing
        waiting += [((*parts, name), (*above, real)) for name in reversed(listing.folders)]


def _list(folder: Location, limits: Limits) -> _Listing:
    listing = _Listing()
    try:
        for name, is_folder in sorted(_entries(folder, limits)):
            folded = name.casefold()
            suffix = folded[folded.rfind(".") :]
            if folded.startswith(".") or folded in _SYSTEM_NAMES:
                continue
            if is_folder:
                listing.folders.append(name)
            elif suffix in IMAGE_SUFFIXES:
                listing.images.append(name)
            elif suffix in ARRAY_SUFFIXES:
                listing.arrays.append(name)
            else:
                (listing.slides if suffix in SLIDE_SUFFIXES else listing.others).append(name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror or error}.") from error
    return listing


def _entries(folder: Location, limits: Limits) -> Iterator[tuple[str, bool]]:
    limits.check_path(folder)
    if isinstance(folder, Url):
        yield from folder.entries()
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if limits.allows and entry.is_symlink() and not entry.name.startswith("."):
                limits.check_path(Path(entry.path))
            yield entry.name, entry.is_dir()


def _template(root: Location, parts: Parts, layout: Layout) -> Row:
    """Return a row with all that a folder's names say of its patches."""
    names = {level: _as_utf8(name) for level, name in layout.names[parts].items()}
    try:
        label = layout.labels.parse(names.get("label", "")) if layout.labels else None
    except InputError:
        raise InputError(
            f'{root.joinpath(*parts)}: label "{names["label"]}" is neither normal nor anomalous. '
            "Name the normal classes with --normal, or change --layout."
        ) from None
    patient, split = names.get("patient"), split_name(names.get("split"))
    return Row(
        "", b"", site_name(names.get("site")), label, names.get("slide", patient), patient, split
    )


def _array_rows(name: str, file: ArrayFile, like: Row, labels: Labels | None) -> Iterator[Row]:
    slide = _as_utf8(file.path.stem) if file.is_slide and like.slide == like.patient else None
    for suffix, image, word, split in file.patches():
        yield Row(
            name + suffix,
            image,
            like.site,
            labels.parse(word) if labels else like.label,
            slide or like.slide,
            like.patient,
            like.split or split,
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


def _describe_levels(
    layout: Layout, templates: Mapping[Parts, Row], *, is_guess: bool
) -> Iterator[str]:
    if layout.labels and layout.labels.normal and "label" in layout.levels:
        rest = {layout.names[parts]["label"] for parts, row in templates.items() if row.label}
        yield f"normal: {quoted(layout.labels.normal.values())}"
        yield f"anomalous: {quoted(sorted(map(_as_utf8, rest))) or 'none'}"
    sites = sorted({row.site for row in templates.values()})
    if is_guess and len(sites) > 1:
        hint = " (if these are patients or slides, say so with --layout)" if sites[5:] else ""
        yield f"{len(sites):,} sites: {quoted(sites, 5)}{hint}"


def _as_utf8(name: str) -> str:
    """Escape a name that is not UTF-8, which every table of results must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
