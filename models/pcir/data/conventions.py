"""The table of conventions: which headings name a column's role, and how names are read.

Nothing is inferred from a column's values. Past these conventions, the user says `--columns`.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from pcir.errors import InputError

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
_ROLES = {
    heading: role
    for role, groups in HEADINGS.items()
    for group in groups
    for heading in group.split()
}
_TRAIN_SPELLINGS = frozenset({"training", "trn", "trainset", "train set", "training set"})
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def heading_key(heading: str) -> str:
    """Return a heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading[:200]).casefold())


def roles_named(cells: Sequence[str], declared: Mapping[str, str]) -> set[str]:
    """Return the roles that these cells would name if they were the header."""
    keys = {heading_key(cell) for cell in cells if cell}
    usual = {_ROLES[key] for key in keys & _ROLES.keys()}
    return usual | {role for role, heading in declared.items() if heading_key(heading) in keys}


def find_columns(
    header: Sequence[str], roles: Iterable[str], declared: Mapping[str, str]
) -> dict[str, int]:
    """Return the position of each of these roles' columns: as declared, or else by its heading."""
    keys = [heading_key(heading) for heading in header]
    taken = set(map(heading_key, declared.values()))
    columns = {}
    for role in roles:
        if role in declared:
            found = _declared_column(header, role, declared[role])
        else:
            found = _usual_columns([key if key not in taken else "" for key in keys], role)
        if len(found) > 1:
            raise InputError(
                f"columns {quoted(header[at] for at in sorted(found))} could each be the {role}. "
                f"Choose one with --columns {role}=HEADING."
            )
        if found:
            columns[role] = found[0]
    return columns


def _declared_column(header: Sequence[str], role: str, heading: str) -> list[int]:
    if not heading:
        return []
    for spelling in (clean, heading_key):
        if found := [at for at, one in enumerate(header) if spelling(one) == spelling(heading)]:
            return found
    raise InputError(f"--columns {role}={heading} names no column. Found: {quoted(header)}.")


def _usual_columns(keys: Sequence[str], role: str) -> list[int]:
    for rank, group in enumerate(HEADINGS[role]):
        if found := [at for word in group.split() for at, key in enumerate(keys) if key == word]:
            # Tables often give a patient or a slide in two ways, and either will do.
            return found[:1] if rank > 1 and role != "label" else found
    return []


def clean(cell: str) -> str:
    """Strip spaces, and the invisible marks that pasting and joining files leave behind."""
    return cell.strip() if cell.isascii() else cell.strip().strip("\ufeff\u200b").strip()


def is_missing(text: str) -> bool:
    """Tell whether a cell holds no name or number."""
    return text.casefold() in MISSING or text == "None"


def site_name(given: str | None) -> str:
    """Return the one spelling of a site, so that "Utrecht " and "utrecht" are the same place.

    Raises:
        InputError: If the name could not stand in a log, a metric's label, a database or a URL.
    """
    # A command line in another encoding arrives with surrogates, which cannot be stored.
    text = (given or "").encode(errors="backslashreplace").decode()
    name = unicodedata.normalize("NFC", text.strip().casefold()) or DEFAULT_SITE
    if len(name) > MAX_SITE_CHARACTERS:
        fault = f"is over the limit of {MAX_SITE_CHARACTERS} characters"
    elif _CONTROL.search(name):
        fault = "holds a control character, such as a tab or a line break"
    elif name in (".", ".."):
        fault = "is only dots, which no URL can name"
    else:
        return name
    raise InputError(f"site {name[:40]!r} {fault}. Choose another name.")


def split_name(given: str | None) -> str | None:
    """Return a split's name case-folded, with every spelling of the training split as "train"."""
    name = (given or "").strip().casefold()
    return TRAIN if name in _TRAIN_SPELLINGS else name or None


def parse_name(text: str, role: str) -> str | None:
    """Read a site, slide, patient or split as it was written, leading zeros and all."""
    if is_missing(text):
        return None
    if "\n" in text or "\r" in text:
        raise InputError(f"{role} {text[:80]!r} runs over several lines. Keep it to one.")
    if re.fullmatch(r"\d[.,]\d+E\+\d+", text):
        raise InputError(
            f'{role} "{text}" is a long number that a spreadsheet has rounded. '
            "Format the column as text and enter it again."
        )
    # pandas turns whole numbers into floats when their column has a gap.
    return text[:-2] if re.fullmatch(r"\d+\.0", text) else text


def parse_mpp(text: str) -> float | None:
    """Read µm per pixel, which may have a decimal comma or the unit."""
    if is_missing(text):
        return None
    number = re.sub(r"[uμ]m.*", "", unicodedata.normalize("NFKC", text)).replace(",", ".")
    with suppress(ValueError):
        if 0.01 <= (mpp := float(number)) <= 100:
            return mpp
    raise InputError(f'mpp "{text}" is not µm per pixel, such as 0.5. Correct it, or empty it.')


def quoted(names: Iterable[str], most: int = 12) -> str:
    """List the first few names in quotation marks, for a message."""
    shown = [f'"{name[:80]}"' for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if shown[most:] else "")
