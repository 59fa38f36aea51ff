"""What the levels of a tree of folders mean: site, label, slide, patient or split."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pcir.data.conventions import TRAIN, quoted, site_name, split_name
from pcir.data.dataset import Facts
from pcir.data.files import Parts, as_utf8
from pcir.data.labels import Labels, is_label, meaning
from pcir.data.urls import Location
from pcir.errors import InputError

Sites = Collection[str]  # Those of a bundle. A folder that is named as one is that site.
Names = Sequence[Sequence[str]]  # For each folder, those that lead to it.

_SKIP = "_"
_ROLES = ("site", "label", "slide", "patient", "split", _SKIP)
# These hold the files of the folder above and say nothing more, as in BMAD's good/img.
_CONTAINER = re.compile(r"(?i)imgs?|images?|patches|tiles|rgb|data|png|jpe?g")
# A level has a role if all of its folders are named so.
_NAMES = {
    "split": re.compile(
        r"(?i)(train(ing)?|trn|val|valid|validation|id_val|dev|test|testing)(_public|_private.*)?"
    ),
    "site": re.compile(r"(?i)(site|hospital|center|centre|lab|scanner|env)[ _-]?(\d+|[ _-][a-z])"),
    "patient": re.compile(r"(?i)(patient|pat|pt|case|subject)[ _-]?\d+|tcga-\w\w-\w{4}"),
    "slide": re.compile(r"(?i)(slide|wsi)[ _-]?\d.*|patient_\d+_node_\d|tcga-\w\w-\w{4}-.+"),
}
# Hospitals are few and large, and patients many and small. Past the first number, each site must
# have so many files on average.
_FEW_SITES, _MOST_SITES, _FILES_A_SITE = 5, 20, 100
_LEVELS = "Join site, label, slide, patient and split with /, with _ for a level to skip."
_SAY = (
    "Say what each level is with --layout, as in --layout site or --layout patient/label, with _ "
    "for a level that means nothing. If they are classes, name the normal ones with --normal."
)


@dataclass
class Layout:
    """How a tree is read."""

    levels: list[str] = field(default_factory=list)  # The role of each.
    facts: dict[Parts, Facts] = field(default_factory=dict)  # For each folder of files.
    classes: list[str] = field(default_factory=list)  # The names that are, or could be, labels.
    unread: str | None = None  # It names a level that was given no role, and asks for `--layout`.
    doubt: str | None = None  # For a `Dataset`'s field of this name.
    notes: list[str] = field(default_factory=list)  # Phrases for its description.


def read_layout(
    root: Location, folders: Counter[Parts], layout: str | None, labels: Labels | None, sites: Sites
) -> Layout:
    """Read the names of a tree's folders, by `layout` or else by the conventions.

    `folders` counts the files in each, by the names that lead to it from `root`.
    """
    names = {
        parts: [as_utf8(name) for name in parts if layout or not _CONTAINER.fullmatch(name)]
        for parts in sorted(folders)
    }
    top = as_utf8(root.resolve().name)
    if layout:
        found = Layout(_declared_levels(root, min(folders, key=len), layout))
        below = {name for parts in names.values() for name in parts[len(found.levels) :]}
        if below := {name for name in below if not _CONTAINER.fullmatch(name)}:
            found.doubt = f"--layout does not reach the folders {quoted(sorted(below), 6)}. {_SAY}"
    else:
        most = min(max(_FEW_SITES, folders.total() // _FILES_A_SITE), _MOST_SITES)
        found, labels = _by_convention(root, list(names.values()), labels, sites, most)
    usual = {"site": top} if top.casefold() in sites else {}
    named = {parts: usual | dict(zip(found.levels, names[parts], strict=False)) for parts in names}
    for parts, roles in named.items():
        try:
            facts: Facts = {role: roles.get(role) for role in ("slide", "patient")}
            facts |= {"site": site_name(roles.get("site")), "split": split_name(roles.get("split"))}
            found.facts[parts] = facts | {"label": labels and labels.parse(roles.get("label", ""))}
        except InputError as error:
            raise InputError(f"{root.joinpath(*parts)}: {error}") from None
    if "label" in found.levels:
        found.classes = sorted({roles["label"] for roles in named.values() if "label" in roles})
        found.doubt = f"The folders {quoted(found.classes)} in {root} give no label."
        if labels and labels.normal:
            rest = quoted(name for name in found.classes if labels.parse(name)) or "none"
            found.notes += [f"normal: {quoted(labels.normal.values())}", f"anomalous: {rest}"]
    elif len(top) > 2 and meaning(top):
        found.doubt = f'Its folder is named "{top}". Give the folder above, which has the labels.'
    if len(all_sites := sorted({facts["site"] for facts in found.facts.values()})) > 1:
        other = "/".join(found.levels).replace("site", "patient")
        is_sure = layout or "patient" in found.levels or not set(all_sites).isdisjoint(sites)
        hint = "" if is_sure else f" (if these folders are patients, give --layout {other})"
        found.notes.append(f"{len(all_sites):,} sites: {quoted(all_sites, 5)}{hint}")
    return found


def _declared_levels(root: object, shallowest: Parts, layout: str) -> list[str]:
    words = [word.strip() for word in layout.casefold().replace("\\", "/").split("/") if word]
    levels = words[:-1] if words[-1:] == ["image"] else words
    if wrong := [r for r in levels if r not in _ROLES or (r != _SKIP and levels.count(r) > 1)]:
        raise InputError(f'--layout: "{wrong[0]}" is unknown or repeated. {_LEVELS}')
    if len(shallowest) < len(levels):
        raise InputError(
            f"{'/'.join([str(root), *shallowest])} holds files at depth {len(shallowest)}, but "
            f"--layout {layout} puts them at depth {len(levels)}. Move them, or change the layout."
        )
    return levels


def _by_convention(
    root: Location, folders: Names, labels: Labels | None, sites: Sites, most_sites: int
) -> tuple[Layout, Labels | None]:
    """Give each level the role that its names state. Also return the reader of its labels."""
    depths = range(max(map(len, folders)))
    levels = [sorted({parts[at] for parts in folders if len(parts) > at}) for at in depths]
    roles: list[str | None] = []
    for names in levels:
        role = _role(names, labels, sites)
        if role is None and (good := _benchmark_class(root, folders, roles)):
            role, labels = "label", labels and (labels if labels.normal else Labels([good]))
        roles.append(None if role in roles else role)
    found = Layout()
    for at, (role, names) in enumerate(zip(roles, levels, strict=True)):
        if role is None:
            unknown = f"{root}: the meaning of the folders {quoted(names, 6)} is not known"
            found.classes += names
            # With labels below it, a level can only be a site or a patient. With none, it may be
            # the label too, which matters only where labels are read.
            is_above = "label" in roles[at:] or (labels is not None and "label" not in roles)
            is_free = "site" not in [*roles, *found.levels] and len(names) <= most_sites
            if is_above and is_free and all(map(_may_be_a_site, names)):
                role, found.doubt = "site", f"{unknown}, and they could be the labels. {_SAY}"
            else:
                found.unread = found.unread or f"{unknown}. {_SAY}"
                found.notes.append(f"not read: the folders {quoted(names, 3)} (see --layout)")
        found.levels.append(role or _SKIP)
    return found, labels


def _role(names: Sequence[str], labels: Labels | None, sites: Sites) -> str | None:
    is_label_level = all(map(is_label, names)) or (labels and any(map(labels.is_named, names)))
    if any(name.casefold() in sites for name in names) and not (labels and is_label_level):
        return "site"
    if is_label_level:
        return "label"
    return next((role for role, form in _NAMES.items() if all(map(form.fullmatch, names))), None)


def _may_be_a_site(name: str) -> bool:
    """Hospitals go by words. A name with a number is as likely a patient's or a slide's."""
    return not (re.search(r"\d", name) or _NAMES["split"].fullmatch(name)) and meaning(name) is None


def _benchmark_class(root: Location, folders: Names, above: list[str | None]) -> str | None:
    """Return "good" for MVTec's layout: train/good, test/good and test/<each defect>."""
    at = len(above)
    deep = [parts for parts in folders if len(parts) > at]
    good = next((parts[at] for parts in deep if parts[at].casefold() in ("good", "ok")), None)
    if "split" not in above:  # DATA may be the test folder itself.
        return good if not above and _NAMES["split"].fullmatch(root.resolve().name) else None
    trained = {parts[at] for parts in deep if split_name(parts[above.index("split")]) == TRAIN}
    return good if trained == {good} else None
