"""Which column of a manifest holds what, and how its cells are read."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from pcir.data.labels import MISSING, Labels, is_label, is_tissue_class, meaning, quoted
from pcir.data.tables import Table
from pcir.errors import InputError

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
        "tumor tumour istumor istumour cancer iscancer malignant ismalignant abnormal isabnormal",
        "diagnosis dx",
        " ".join(MARKS_NORMAL),
    ),
    "slide": ("slide", "slideid", "slidename wsi wsiid wsiname"),
    "patient": (
        "patient",
        "patientid",
        "patientno patientnr patientnumber patientcode patid pid mrn subject subjectid participant "
        "participantid donor donorid bcrpatientbarcode patientbarcode",
        "case caseid caseno casenr casenumber casesubmitterid",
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
# These head labels in some tables and other things in others, so their values decide.
_PERHAPS_LABELS = frozenset(
    {"class", "classes", "classname", "classid", "category", "target", "y", "anomaly", "annotation"}
    | {"type", "tissue", "tissuetype", "tissueclass", "sampletype", "finding", "pathology"}
)
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 20_000, 64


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
                # Tables often give a patient or a slide in two ways, and either will do.
                choose(field, found[:1] if rank > 1 and field != "label" else sorted(found))
    if "path" not in columns:
        raise InputError(
            f'{name} has no column "path". Found: {quoted(header)}. '
            'Add a header that calls the column of image files "path".'
        )
    if labels and "label" not in columns:
        unused = [
            index
            for index, key in enumerate(keys)
            if index not in columns.values()
            and "pred" not in key
            and (key != "y" or "x" not in keys)
        ]
        choose("label", _label_columns(table, unused[:_SAMPLE_COLUMNS], labels))
    return columns


def _label_columns(table: Table, unused: Sequence[int], labels: Labels) -> list[int]:
    """Find labels under any other heading, since to ignore them would fit tumour as normal."""
    ranks: dict[int, int] = {}
    for column in unused:
        is_likely = heading_key(table.header[column]) in _PERHAPS_LABELS
        values: set[str] = set()
        with suppress(InputError):  # What is wrong in a column that matters is met again later.
            for _, cells in islice(table.records([column]), _SAMPLE_ROWS):
                value = clean(cells[column]) if column < len(cells) else ""
                if value.casefold() not in MISSING and value != clean(table.header[column]):
                    values.add(value)
                    is_open = is_likely or labels.normal or is_tissue_class(value)
                    if len(values) > 100 or not is_open:
                        break
            else:
                named = [value for value in values if labels.is_named(value)]
                if named and (is_likely or not all(value.isdecimal() for value in named)):
                    ranks[column] = 3
                elif any(map(is_tissue_class, values)) and (
                    is_likely or all(meaning(value) is not None for value in values)
                ):
                    ranks[column] = 2
                elif is_likely and values and all(map(is_label, values)):
                    ranks[column] = 1
    return [column for column, rank in ranks.items() if rank == max(ranks.values())]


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
