"""The words in which people write labels, and the user's own choice of normal classes."""

# ruff: noqa: SIM905 - Lists of words read best as text.
import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

from pcir.data.conventions import MISSING, Normal, quoted
from pcir.errors import InputError

_UNKNOWN = re.compile("|".join([*map(re.escape, MISSING), r"\?", "un[ _-]?(known|labell?ed)"]))
_NO_CLASSES = "It has no labels. Say where they are with --columns label=HEADING, or --layout."

# These can only be a diagnosis, whereas "yes" or "good" may answer any question.
_HEALTHY = {"normal", "normals", "benign", "healthy"}
_DISEASED = set(
    "anomalous anomaly anomalies abnormal malignant malignancy tumor tumors tumour tumours "
    "tumoral cancer cancerous carcinoma adenocarcinoma metastasis metastases metastatic "
    "neoplastic neoplasm lesion lesions lesional diseased pathological".split()
)
_NORMAL = _HEALTHY | set("0 false no n negative neg good ok".split())
_ANOMALOUS = _DISEASED | set("1 true yes y positive pos bad ungood defect defective ko".split())
# Beside a label these change nothing, as in "normal_tissue" and "Primary Tumor".
_QUALIFIERS = set(
    "tissue tissues patch patches tile tiles slide slides image images region regions sample "
    "samples case cases cells class solid primary invasive mucosa epithelium colon lung breast "
    "prostate lymph node colonic colorectal gastric stomach liver kidney skin brain area areas "
    "gland glands cell ductal lobular squamous adjacent in".split()
)


class Labels:
    """Reads labels by the usual words or, given `normal`, as those classes against the rest.

    With `keeps_words`, a word such as "normal" or "benign" stays normal beside the named classes.
    """

    def __init__(self, normal: Normal = None, *, keeps_words: bool = False) -> None:
        self._keeps_words = keeps_words
        names = normal.split(",") if isinstance(normal, str) else map(str, normal or ())
        self.normal = {_class_key(name): name.strip() for name in names if name.strip()}
        if normal is not None and not self.normal:
            raise InputError("--normal is empty. Name the normal classes, as in --normal NORM,LYM.")

    def parse(self, text: str, place: str = "") -> bool | None:
        """Return True for anomalous, False for normal and None for unknown, or raise."""
        if self.is_named(text):
            return False
        if _UNKNOWN.fullmatch(text.casefold()):
            return None
        is_class_number = text.isdecimal() and any(map(str.isdecimal, self.normal))
        if self._keeps_words and not is_class_number and meaning(text) is False:
            return False
        if (label := True if self.normal else meaning(text)) is None:
            raise InputError(
                f'{place}label "{text}" is neither normal nor anomalous. Use 0/1, normal/tumor, or '
                "leave it empty. Name other normal classes with --normal, or another column with "
                "--columns label=HEADING."
            )
        return label

    def is_named(self, text: str) -> bool:
        """Tell whether the user named this class as normal."""
        return bool(self.normal) and _class_key(text) in self.normal

    def check_found(self, classes: Collection[str], data: object) -> None:
        """Refuse a normal class that `data` lacks: a slip would make its patches anomalous."""
        found = set(map(_class_key, classes))
        if missing := [name for key, name in self.normal.items() if key not in found]:
            names = sorted(name for name in classes if name)
            raise InputError(
                f"--normal names {quoted(missing)}, which {data} does not have. "
                + (f"Its classes are {quoted(names)}." if names else _NO_CLASSES)
            )


@lru_cache(maxsize=1024)
def meaning(text: str) -> bool | None:
    """Return True for a word for anomalous, False for a word for normal, and otherwise None."""
    words = _tokens(text)
    telling = [word for word in words if word not in _QUALIFIERS]
    joined = "".join(telling)
    if len(words) > 1 and len(joined) < 3:  # "slide_1" is no label, and "lung_n" is a class.
        return None
    if joined in _NORMAL or joined in _ANOMALOUS:
        return joined in _ANOMALOUS
    negated = {joined.removeprefix(word) for word in ("no", "non", "not")}
    negated |= {joined.removesuffix(word) for word in ("free", "negative")}
    if opposites := [word for word in negated & (_NORMAL | _ANOMALOUS) if len(word) > 2]:
        return _ANOMALOUS.isdisjoint(opposites)
    # Words that agree, as in "0_normal" and "malignant tumor".
    said = set(telling)
    if said & _HEALTHY and said <= _HEALTHY | {"0"}:
        return False
    return True if said & _DISEASED and said <= _DISEASED | {"1", "positive"} else None


def is_label(text: str) -> bool:
    """Tell whether `text` is one of the usual words for normal, anomalous or unknown."""
    return bool(_UNKNOWN.fullmatch(text.casefold())) or meaning(text) is not None


def is_diagnosis(text: str) -> bool:
    """Tell a label such as "nontumor" from one such as "yes", which may answer any question."""
    joined = "".join(_tokens(text))
    return any(word in joined for word in _HEALTHY | _DISEASED)


def _tokens(text: str) -> list[str]:
    """Split into lower-case words and numbers. The sign stays, as in -1 and ER+."""
    text = unicodedata.normalize("NFKC", text).strip()
    text = re.sub(r"^(\d+)([.,]0+)?([eE]\+?0+)?$", r"\1", text)  # A whole number, saved as a float.
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text).casefold()
    return re.findall(r"[^\W\d_]+|\d+(?:[.,]\d+)?|^-|-$|[^\w\s-]", text)


def _class_key(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(_tokens(text)))
