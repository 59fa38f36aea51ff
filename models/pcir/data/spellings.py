"""The ways in which people write labels, splits and identifiers."""

import re
import unicodedata

from pcir.errors import InputError

TRAIN = "train"
SPLIT_WORDS = frozenset({TRAIN, "val", "valid", "validation", "id_val", "dev", "test", "testing"})

# What R, pandas, databases and spreadsheets write for a missing value.
_MISSING = frozenset({"", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
_NORMAL = "0 false no n normal negative neg benign healthy good nontumor nontumour notumor notumour"
_ANOMALOUS = (
    "1 true yes y anomalous anomaly abnormal positive pos malignant bad "
    "tumor tumour cancer metastasis"
)
LABELS: dict[str, bool | None] = {
    **dict.fromkeys(_NORMAL.split(), False),
    **dict.fromkeys(_ANOMALOUS.split(), True),
    **dict.fromkeys(["?", "unknown", "unlabelled", "unlabeled", *_MISSING], None),
}


def label_word(text: str) -> str:
    """The spelling under which `LABELS` would hold this text."""
    word = re.sub(r"(?<=[a-z])[ _-](?=[a-z])", "", unicodedata.normalize("NFKC", text).casefold())
    return re.sub(r"^([01])([.,]0+)?(e\+?0+)?$", r"\1", word)


def parse_label(text: str) -> bool | None:
    """True for anomalous, False for normal, None for unknown."""
    word = text if text in LABELS else label_word(text)
    if word not in LABELS:
        raise InputError(
            f'label "{text}" is neither normal nor anomalous. '
            "Use 0/1, normal/tumor, or leave it empty."
        )
    return LABELS[word]


def parse_name(text: str, column: str) -> str | None:
    """A site, slide, patient or split as it was written, leading zeros and all."""
    if text.casefold() in _MISSING or text == "None":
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


def parse_split(text: str) -> str | None:
    """Case-folded, with every spelling of the training split as "train"."""
    name = parse_name(text.casefold(), "split")
    return TRAIN if name in {"training", "trn", "trainset", "train set", "training set"} else name
