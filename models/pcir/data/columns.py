"""Which column of a manifest holds what, and how its cells are read."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from pcir.data.labels import MISSING, Labels, is_label, is_tissue_class, meaning, quoted
from pcir.data.tables import Table
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES

MARKS_NORMAL = ("isnormal", "normal", "isbenign", "benign", "ishealthy", "healthy")  # 1 is normal.
# Each field's headings, in groups from the surest down. The first group that is there wins.
_HEADINGS = {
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
}
_FIELDS = {
    heading: field
    for field, groups in _HEADINGS.items()
    for group in groups
    for heading in group.split()
}
# These head labels or patients in some tables and other things in others, so their values decide.
_PERHAPS_LABELS = re.compile(
    r"class(es|name|id)?|category|target|y|(is)?anomaly|finding|(histo)?pathology|histology|"
    r"metastasis|.*diagnosis|tissueclass"
)
_PERHAPS_CLASSES = ("tissue", "tissuetype", "sampletype", "type", "annotation")  # 1 is no label.
_PERHAPS_PATIENTS = ("case", "subject", "pid")
_SAMPLE_ROWS, _SAMPLE_COLUMNS, _MAX_CLASSES = 20_000, 64, 100


def heading_key(heading: str) -> str:
    """Return a heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading[:200]).casefold())


def header_score(cells: Sequence[str]) -> int:
    """Count the fields that these cells name, or return 0 if they name no path."""
    fields = {_FIELDS.get(heading_key(cell)) for cell in cells if cell} - {None}
    return len(fields) if "path" in fields else 0


def find_columns(name: object, table: Table, labels: Labels | None) -> dict[str, int]:
    """Return the position of each field's column. Without `labels`, no label is looked for."""
    header = table.header
    if not any(header):
        raise InputError(f'{name} is empty. A manifest has a header with a column "path".')
    keys = [heading_key(heading) for heading in header]
    columns: dict[str, int] = {}

    def choose(field: str, found: Sequence[int]) -> None:
        if len(found) > 1:
            raise InputError(
                f"{name}: columns {quoted(header[index] for index in found)} could each be "
                f'the {field}. Name one of them "{field}", and the others something else.'
            )
        if found:
            columns[field] = found[0]

    for field, groups in _HEADINGS.items():
        for rank, group in enumerate(groups if labels or field != "label" else ()):
            if field not in columns:
                found = [at for word in group.split() for at, key in enumerate(keys) if key == word]
                found = [at for at in found if rank < 2 or _could_be(field, table, at)]
                # Tables often give a patient or a slide in two ways, and either will do.
                choose(field, found[:1] if rank > 1 and field != "label" else sorted(found))
    if "path" not in columns:
        raise InputError(
            f'{name} has no column "path". Found: {quoted(header)}. '
            'Add a header that calls the column of image files "path".'
        )
    if labels and "label" not in columns:
        # Beside an x, y is a coordinate. Beside a p-value, is_anomaly is a model's verdict.
        others = {"y": "x", "isanomaly": "pvalue"}
        unused = [
            at
            for at, key in enumerate(keys)
            if at not in columns.values() and "pred" not in key and others.get(key) not in keys
        ]
        ranks = {at: _label_rank(table, at, labels) for at in unused[:_SAMPLE_COLUMNS]}
        choose("label", [at for at, rank in ranks.items() if 0 < rank == max(ranks.values())])
    return columns


def _sample(table: Table, column: int, rows: int = _SAMPLE_ROWS) -> Counter[str]:
    """Count a column's first values, stopping once there are too many for classes."""
    values: Counter[str] = Counter()
    heading = clean(table.header[column])
    with suppress(InputError):  # What is wrong in a column that matters is met again later.
        for _, cells in islice(table.records([column]), rows):
            value = clean(cells[column]) if column < len(cells) else ""
            if value.casefold() not in MISSING and value != heading:
                values[value] += 1
                if len(values) > _MAX_CLASSES:
                    break
    return values


def _could_be(field: str, table: Table, column: int) -> bool:
    """Tell whether the values bear out a heading that has other meanings too."""
    if field == "label":  # A `ground_truth` may list masks.
        endings = (*IMAGE_SUFFIXES, ".npy", ".xml", "json")
        return not any(value.casefold().endswith(endings) for value in _sample(table, column, 1000))
    if heading_key(table.header[column]) not in _PERHAPS_PATIENTS:
        return True
    values = _sample(table, column)
    if not re.search(r"\d", "".join(values)):  # Words, such as case and control.
        return len(values) > 2 and not any(map(is_tissue_class, values))
    # A number for each row would split a slide among patients.
    numbers_rows = len(values) == values.total() >= 20 and all(map(str.isdecimal, values))
    return not (numbers_rows or all(map(is_label, values)))


def _label_rank(table: Table, column: int, labels: Labels) -> int:
    """Rate from 0 to 3 how surely a column holds labels, which would be harmful to ignore."""
    key = heading_key(table.header[column])
    is_likely = key in _PERHAPS_CLASSES or _PERHAPS_LABELS.fullmatch(key)
    first = _sample(table, column, 200)
    if first and not (is_likely or labels.normal or any(map(is_tissue_class, first))):
        return 0
    values = _sample(table, column)
    if not 0 < len(values) <= _MAX_CLASSES:
        return 0
    if any(labels.is_named(value) and (is_likely or not value.isdecimal()) for value in values):
        return 3
    classes = [value for value in values if is_tissue_class(value)]
    meanings = set(map(meaning, classes))
    are_labels = all(map(is_label, values))
    if is_likely and classes and (len(values) > 1 or are_labels):
        return 2
    if _PERHAPS_LABELS.fullmatch(key):
        return 1 if are_labels or (key.startswith("class") and len(values) > 1) else 0
    # Under any other heading, diseases alone may name the cohort, unless normal rows follow them.
    has_normal = False in meanings or "norm" in map(str.casefold, classes)
    goes_on = are_labels and values.total() == _SAMPLE_ROWS
    is_all_classes = len(classes) == len(values) or (are_labels and bool(classes))
    return 2 if meanings >= {False, True} or (is_all_classes and (has_normal or goes_on)) else 0


def clean(cell: str) -> str:
    """Strip spaces, and the invisible marks that pasting and joining files leave behind."""
    return cell.strip() if cell.isascii() else cell.strip().strip("\ufeff\u200b").strip()


def parse_name(text: str, column: str) -> str | None:
    """Read a site, slide, patient or split as it was written, leading zeros and all."""
    if text.casefold() in MISSING or text == "None":
        return None
    if "\n" in text or "\r" in text:
        raise InputError(f"{column} {text[:80]!r} runs over several lines. Keep it to one.")
    if re.fullmatch(r"\d[.,]\d+E\+\d+", text):
        raise InputError(
            f'{column} "{text}" is a long number that a spreadsheet has rounded. '
            "Format the column as text and enter it again."
        )
    # pandas turns whole numbers into floats when their column has a gap.
    return text[:-2] if re.fullmatch(r"\d+\.0", text) else text


def parse_mpp(text: str) -> float | None:
    """Read µm per pixel, which may have a decimal comma or the unit."""
    if text.casefold() in MISSING or text == "None":
        return None
    number = re.sub(r"[uμ]m.*", "", unicodedata.normalize("NFKC", text)).replace(",", ".")
    with suppress(ValueError):
        if 0.01 <= (mpp := float(number)) <= 100:
            return mpp
    raise InputError(f'mpp "{text}" is not µm per pixel, such as 0.5. Correct it, or empty it.')
