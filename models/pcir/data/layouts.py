"""What the levels of a tree of folders mean: site, label, slide, patient or split."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pcir.data.dataset import TRAIN, split_name
from pcir.data.labels import Labels, is_label, is_tissue_class, meaning, quoted
from pcir.errors import InputError

Parts = tuple[str, ...]

_SKIP = "_"
_LEVELS = ("site", "label", "slide", "patient", "split", _SKIP)
_SPLIT = re.compile(r"(train|val|valid|validation|id_val|dev|test|testing)(_public|_private.*)?")
# These hold the files of the folder above and say nothing more, as in BMAD's good/img.
_CONTAINER = re.compile(r"(?i)imgs?|images?|patches|tiles|rgb|data|png|jpe?g")
_NUMBERED = {
    "patient": re.compile(r"(?i)(patient|pat|pt|case|subject)[ _-]?\d+|tcga-\w\w-\w{4}"),
    "slide": re.compile(r"(?i)(slide|wsi)[ _-]?\d.*|patient_\d+_node_\d|tcga-\w\w-\w{4}-.+"),
}


@dataclass(frozen=True)
class Layout:
    """How a tree is read.

    Attributes:
        levels: What each level means.
        names: For each folder of patches, the name that it has at each level.
        labels: Reads the names at the label's level. None leaves them unread.
    """

    levels: Sequence[str]
    names: Mapping[Parts, Mapping[str, str]]
    labels: Labels | None


def given_layout(
    root: object, folders: Sequence[Parts], layout: str, labels: Labels | None
) -> Layout:
    """Read folders by a layout such as "site/slide/label"."""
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
            f"{'/'.join([str(root), *shallowest])} holds images at depth {len(shallowest)}, but "
            f"--layout {layout} puts them at depth {len(levels)}. Move them, or change the layout."
        )
    names = {parts: dict(zip(levels, parts, strict=False)) for parts in folders}
    return Layout(levels, names, labels)


def guess_layout(root: object, folders: Sequence[Parts], labels: Labels | None) -> Layout:
    """Tell what each level means from its folders' names, or refuse where that is a guess."""
    telling = {
        parts: [name for name in parts if not _CONTAINER.fullmatch(name)] for parts in folders
    }
    levels: list[str] = []
    for depth in range(max(map(len, telling.values()))):
        names = sorted({parts[depth] for parts in telling.values() if len(parts) > depth})
        if good := _benchmark_class(str(root), list(telling.values()), depth, levels):
            labels = Labels([good]) if labels and not labels.normal else labels
            levels.append("label")
        else:
            levels.append(_level(root, names, labels))
    # Below a label, any other name is more likely a slide than a site.
    after_label = levels[levels.index("label") :] if "label" in levels else []
    if len(set(levels)) < len(levels) or "site" in after_label:
        deepest = max(folders, key=len)
        raise InputError(
            f'{root}: the folder "{"/".join(deepest)}" is not [site/][label/]. Say '
            "what each level is, as in --layout site/slide/label, with _ for a level to skip."
        )
    named = {parts: dict(zip(levels, telling[parts], strict=False)) for parts in folders}
    return Layout(levels, named, labels)


def _benchmark_class(
    root: str, folders: Sequence[Sequence[str]], depth: int, above: Sequence[str]
) -> str | None:
    """Return the normal class of MVTec's layout: train/good, test/good and test/<each defect>."""
    deep = [parts for parts in folders if len(parts) > depth]
    names = {parts[depth] for parts in deep}
    if all(map(is_label, names)):
        return None
    if "split" in above:
        at = above.index("split")
        trained = {parts[depth] for parts in deep if split_name(parts[at]) == TRAIN}
    else:  # DATA may be the test folder itself.
        is_test = not above and _SPLIT.fullmatch(root.rstrip("/").rpartition("/")[2].casefold())
        trained = {name for name in names if is_test and name.casefold() == "good"}
    normal = {name for name in names if meaning(name) is False}
    if len(normal) != 1 or trained != normal:
        return None
    good = normal.pop()
    # Beside train/normal alone, test/leeds may as well be a site.
    is_tested = sum(parts[depth] == good for parts in deep) > 1
    return good if is_tested or good.casefold() == "good" else None


def _level(root: object, names: Sequence[str], labels: Labels | None) -> str:
    if labels and any(map(labels.is_named, names)):
        return "label"
    kinds = {_kind(name): name for name in reversed(names)}
    classes = [name for name in names if is_tissue_class(name) or is_label(name)]
    if kinds.keys() == {"label"}:
        return "label"
    if labels is None and classes:  # Scoring refuses no class, and only needs to know the sites.
        has_label = any(meaning(name) is not None for name in names)
        return "label" if has_label or 2 * len(classes) > len(names) else "site"
    if labels and labels.normal and classes:
        labels.check_found(names, root)
    if labels and any(map(is_tissue_class, names)):
        raise InputError(
            f"{root}: the folders {quoted(names)} look like classes of tissue, not sites. Name the "
            "normal ones with --normal CLASS[,CLASS]. If they are sites or slides, say so with "
            "--layout, as in --layout site."
        )
    if kinds.keys() <= {"site", "patient", "slide"}:
        return next(iter(kinds)) if len(kinds) == 1 else "site"
    if len(kinds) > 1:
        found = " and ".join(f'"{name}" looks like a {kind}' for kind, name in kinds.items())
        raise InputError(
            f"{root}: among folders of one level, {found}. If they are classes, name the normal "
            "ones with --normal. Otherwise say what each level is, as in --layout site/label, "
            "with _ for a level that means nothing."
        )
    return "split"


def _kind(name: str) -> str:
    if is_label(name):
        return "label"
    if _SPLIT.fullmatch(split_name(name) or ""):
        return "split"
    return next((kind for kind, pattern in _NUMBERED.items() if pattern.fullmatch(name)), "site")
