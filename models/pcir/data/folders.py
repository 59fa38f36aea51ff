"""A folder of images, whose subfolders may name their site, label, slide, patient or split."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pcir.data.dataset import Dataset, Row
from pcir.data.files import image_in
from pcir.data.sites import site_name
from pcir.data.spellings import LABELS, SPLIT_WORDS, label_word, parse_label, parse_split
from pcir.data.urls import Location, Url
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES

_SKIP = "_"
_LEVELS = ("site", "label", "slide", "patient", "split", _SKIP)
_GUESSED_ORDER = ("split", "site", "label")
_SYSTEM_NAMES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})

Parts = tuple[str, ...]


@dataclass(frozen=True)
class _Listing:
    folders: list[str]
    images: list[str]
    others: int


def open_folder(root: Location, layout: str | None) -> Dataset:
    """Read `root` by `layout`, such as "site/slide/label", or else by its folders' names."""
    folders: list[Parts] = []
    images = others = 0
    for parts, listing in _walk(root):
        images, others = images + len(listing.images), others + listing.others
        if listing.images:
            folders.append(parts)
    if not images:
        raise InputError(
            f"{root} holds no PNG, JPEG, TIFF, WebP or BMP files. "
            "Give a folder of patches, or a manifest file."
        )
    levels = (
        _guess_levels(root, folders) if layout is None else _given_levels(root, folders, layout)
    )
    facts = {parts: _facts(root, parts, levels) for parts in folders}
    absolute = root.absolute()

    def rows() -> Iterator[Row]:
        for parts in folders:
            for name in _list(absolute.joinpath(*parts)).images:
                path = "/".join((*parts, name))
                yield Row(_printable(path), image_in(absolute, path), *facts[parts])

    description = (
        f"{root}: a folder of {images:,} {'image' if images == 1 else 'images'}, "
        f"read as {'/'.join([*levels, 'image'])}"
    )
    return Dataset(description + (f"; other files passed over: {others:,}" if others else ""), rows)


def count_images(root: Location) -> int:
    """How many image files are under a folder, which need not exist."""
    return sum(len(listing.images) for _, listing in _walk(root)) if root.is_dir() else 0


def _list(folder: Location) -> _Listing:
    folders, images, others = [], [], 0
    try:
        for name, is_folder in _entries(folder):
            folded = name.casefold()
            if folded.startswith(".") or folded in _SYSTEM_NAMES:
                continue
            if is_folder:
                folders.append(name)
            elif folded[folded.rfind(".") :] in IMAGE_SUFFIXES:
                images.append(name)
            else:
                others += 1
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror or error}.") from error
    return _Listing(sorted(folders), sorted(images), others)


def _entries(folder: Location) -> Iterator[tuple[str, bool]]:
    if isinstance(folder, Url):
        yield from folder.entries()
    else:
        with os.scandir(folder) as entries:
            yield from ((entry.name, entry.is_dir()) for entry in entries)


def _walk(
    folder: Location, parts: Parts = (), above: tuple[Location, ...] = ()
) -> Iterator[tuple[Parts, _Listing]]:
    real = folder.resolve()
    if real in above:  # Links are followed, but not in a circle.
        return
    listing = _list(folder)
    yield parts, listing
    for name in listing.folders:
        yield from _walk(folder / name, (*parts, name), (*above, real))


def _guess_levels(root: Location, folders: Sequence[Parts]) -> list[str]:
    levels: list[str] = []
    for depth in range(max(map(len, folders))):
        names = sorted({parts[depth] for parts in folders if len(parts) > depth})
        kinds = {_kind(name): name for name in reversed(names)}
        if len(kinds) > 1:
            found = " and ".join(f'"{name}" looks like a {kind}' for kind, name in kinds.items())
            raise InputError(
                f"{root}: among folders of one level, {found}. Rename them, or say what each "
                "level is, as in --layout site/label, with _ for a level that means nothing."
            )
        levels.extend(kinds)
    if levels != [level for level in _GUESSED_ORDER if level in levels]:
        deepest = max(folders, key=len)
        raise InputError(
            f'{root}: the folder "{"/".join(deepest)}" is not [site/][label/]. Say '
            "what each level is, as in --layout site/slide/label, with _ for a level to skip."
        )
    return levels


def _kind(name: str) -> str:
    if label_word(name) in LABELS:
        return "label"
    return "split" if parse_split(name) in SPLIT_WORDS else "site"


def _given_levels(root: Location, folders: Sequence[Parts], layout: str) -> list[str]:
    words = [word.strip() for word in layout.casefold().replace("\\", "/").split("/") if word]
    levels = words[:-1] if words[-1:] == ["image"] else words
    for level in levels:
        if level not in _LEVELS or (level != _SKIP and levels.count(level) > 1):
            raise InputError(
                f'--layout {layout}: "{level}" is unknown or repeated. Join site, label, slide, '
                "patient and split with /, with _ for a level that means nothing."
            )
    shallowest = min(folders, key=len)
    if len(shallowest) < len(levels):
        raise InputError(
            f"{root.joinpath(*shallowest)} holds images at depth {len(shallowest)}, but --layout "
            f"{layout} puts them at depth {len(levels)}. Move them, or change the layout."
        )
    return levels


def _facts(
    root: Location, parts: Parts, levels: Sequence[str]
) -> tuple[str, bool | None, str | None, str | None, str | None]:
    names = dict(zip(levels, map(_printable, parts), strict=False))
    try:
        label = parse_label(names.get("label", ""))
    except InputError:
        raise InputError(
            f'{root.joinpath(*parts)}: label "{names["label"]}" is neither normal nor anomalous. '
            "Call the folder normal, tumor or unlabelled, or change --layout."
        ) from None
    patient, slide = names.get("patient"), names.get("slide")
    split = parse_split(names.get("split", ""))
    return site_name(names.get("site")), label, slide or patient, patient, split


def _printable(name: str) -> str:
    """A file's name may not be UTF-8, which every table of results must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
