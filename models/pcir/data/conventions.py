"""How DATA is read: by the table of conventions or, past those, as the user declares.

Nothing is inferred from a column's values.
"""

import codecs
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pcir.errors import InputError

Columns = str | Mapping[str, str] | None
Normal = str | Iterable[str] | None

DEFAULT_SITE = "default"
TRAIN = "train"
MAX_SITE_CHARACTERS = 100

# What R, pandas, databases and spreadsheets write for a missing value.
MISSING = frozenset({"", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
MARKS_NORMAL = ("isnormal", "normal", "isbenign", "benign", "ishealthy", "healthy")  # 1 is normal.
# Each role's headings, in groups from the surest down. The first group that is there wins.
HEADINGS = {
    "path": (
        "path",
        "filepath imagepath imgpath filename file image",
        "tilepath patchpath imagefile imagename imagefilename img slidepath wsipath slidefile",
    ),
    "site": (
        "site",
        "siteid environment hospital center centre",
        "sitename hospitalid hospitalname centerid centreid institution laboratory",
    ),
    "label": (
        "label",
        "labels",
        "groundtruth truelabel classlabel labelname gt truth",
        "tumor tumour istumor istumour cancer iscancer malignant ismalignant abnormal isabnormal "
        "hastumor hastumour hascancer anomalous isanomalous",
        "diagnosis dx",
        " ".join(MARKS_NORMAL),
        "class classname target category",
    ),
    "slide": ("slide", "slideid", "slidename slideno slidenumber wsi wsiid wsiname"),
    "patient": (
        "patient",
        "patientid",
        "patientno patientnr patientnumber patientcode patid pid mrn subject subjectid participant "
        "participantid donor donorid bcrpatientbarcode patientbarcode ptid personid animalid",
        "caseid caseno casenr casenumber casename casecode casebarcode casesubmitterid case",
        "accession accessionid accessionno accessionnumber",
    ),
    "split": ("split",),
    "mpp": ("mpp", "umperpixel umperpx micronsperpixel μmperpixel μmperpx"),
    "slide_label": ("slidelabel", "slidediagnosis"),
    "sampling": ("sampling",),
    "annotations": (
        "annotations",
        "annotation annotationpath annotationspath annotationfile annotationsfile geojson "
        "geojsonpath geojsonfile",
    ),
}
# Columns that are known to hold no label: coordinates, pandas' index, and what pcir itself writes.
NO_LABELS = frozenset(
    "x y width height unnamed0 index status score pvalue isanomaly calibrated message heatmap "  # noqa: SIM905
    "model revision".split()
)
# pcir's tables put an apostrophe before what a spreadsheet would run, in full-width forms too. A
# leading apostrophe also gets one more, so that taking one off always gives the text back.
NEEDS_APOSTROPHE = re.compile(r"['\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_ROLES = {word: role for role, groups in HEADINGS.items() for word in " ".join(groups).split()}
_TRAIN_SPELLINGS = frozenset({"training", "trn", "trainset", "train set", "training set"})


@dataclass(frozen=True, kw_only=True)
class Declared:
    """How to read DATA. A public call makes one from its keywords, and passes it on whole.

    Each field is the commands' option of that name. `columns` may also be a mapping, and `normal` a
    list. An empty heading in `columns` says that no column has that role.
    """

    layout: str | None = None
    columns: Columns = None
    encoding: str | None = None
    normal: Normal = None
    all_normal: bool = False
    split: str | None = None
    slide_folder: str | os.PathLike[str] | None = None
    annotations: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self.headings()
        try:
            "a".encode(self.codec)  # Unlike a look-up, this refuses codecs that are not for text.
        except (LookupError, ValueError):
            name = quoted([self.encoding or ""])
            raise InputError(f"--encoding {name} is no text encoding, such as cp1250.") from None

    def headings(self) -> dict[str, str]:
        """Return `columns` as a heading for each role."""
        if isinstance(self.columns, str):
            # A heading may itself hold a comma, so only one that comes before "ROLE=" divides.
            items = re.split(r",(?=[\w -]+=)", self.columns) if self.columns else []
        else:
            items = [f"{role}={heading or ''}" for role, heading in (self.columns or {}).items()]
        headings = {}
        for item in items:
            word, equals, heading = item.partition("=")
            role = re.sub(r"[ -]", "_", word.strip().casefold())
            if not equals or role not in HEADINGS or role in headings:
                raise InputError(
                    f'--columns: "{item[:80]}" is not ROLE=HEADING, or repeats a role. '
                    f"The roles are {', '.join(HEADINGS)}."
                )
            headings[role] = heading.strip()
        return headings

    @property
    def codec(self) -> str:
        """The name of the codec that reads a text table. UTF-8 may begin with a mark."""
        name = self.encoding or "utf-8"
        return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


UNDECLARED = Declared()


def heading_key(heading: str) -> str:
    """Return a heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading[:200]).casefold())


def header_score(cells: Sequence[str], declared: Mapping[str, str], needed: Iterable[str]) -> int:
    """Count the roles that these cells would name as a header, if a `needed` one is among them."""
    keys = {heading_key(cell) for cell in cells if cell}
    roles = {_ROLES[key] for key in keys & _ROLES.keys()}
    roles |= {role for role, heading in declared.items() if heading_key(heading) in keys}
    return 0 if roles.isdisjoint(needed) else len(roles)


def find_column(header: Sequence[str], role: str, declared: Mapping[str, str]) -> int | None:
    """Return the position of a role's column: as declared, or else by its heading."""
    keys, found = list(map(heading_key, header)), []
    if heading := declared.get(role):
        found = [at for at, one in enumerate(header) if one == heading]
        found = found or [at for at, key in enumerate(keys) if key == heading_key(heading)]
        if not found:
            raise InputError(f"--columns {role}={heading} names none of {quoted(header)}.")
    taken = set(map(heading_key, declared.values()))
    for rank, group in enumerate(() if role in declared else HEADINGS[role]):
        words = [word for word in group.split() if word not in taken]
        if found := [at for word in words for at, key in enumerate(keys) if key == word]:
            if rank > 1 and role != "label":  # A patient or a slide is often given in two ways.
                return found[0]
            break
    if len(found) > 1:
        raise InputError(
            f"columns {quoted(header[at] for at in sorted(found))} could each be the {role}. "
            f"Choose one with --columns {role}=HEADING."
        )
    return found[0] if found else None


def clean(cell: str) -> str:
    """Strip spaces, and the invisible marks that pasting and joining files leave behind."""
    return cell.strip() if cell.isascii() else cell.strip().strip("\ufeff\u200b").strip()


def is_missing(text: str) -> bool:
    """Tell whether a cell holds no name or number."""
    return text.casefold() in MISSING or text == "None"


def site_name(given: str | None) -> str:
    """Return the one spelling of a site, so that "Utrecht " and "utrecht" are the same place.

    A name that could not stand in a log, a metric's label, a database or a URL is refused.
    """
    # A command line in another encoding arrives with surrogates, which cannot be stored.
    text = (given or "").encode(errors="backslashreplace").decode()
    name = unicodedata.normalize("NFC", text.strip().casefold()) or DEFAULT_SITE
    if len(name) > MAX_SITE_CHARACTERS or re.search(r"[\x00-\x1f\x7f-\x9f]|^\.\.?$", name):
        raise InputError(
            f"site {name[:40]!r} is over the limit of {MAX_SITE_CHARACTERS} characters, holds a "
            "control character such as a tab, or is only dots. Choose another name."
        )
    return name


def split_name(given: str | None) -> str | None:
    """Return a split's name case-folded, with every spelling of the training split as "train"."""
    name = (given or "").strip().casefold()
    return TRAIN if name in _TRAIN_SPELLINGS else name or None


def parse_name(text: str, role: str) -> str | None:
    """Read a site, slide, patient or split as it was written, leading zeros and all."""
    if is_missing(text):
        return None
    if re.fullmatch(r"\d[.,]\d+E\+\d+", text):
        raise InputError(
            f'{role} "{text}" is a long number that a spreadsheet has rounded. '
            "Format the column as text and enter it again."
        )
    # pandas turns whole numbers into floats when their column has a gap.
    return text[:-2] if re.fullmatch(r"\d+\.0", text) else text


def quoted(names: Iterable[str], most: int = 12) -> str:
    """List the first few names in quotation marks, for a message."""
    shown = [f'"{name[:80]}"' for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if shown[most:] else "")
