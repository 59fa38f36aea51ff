"""What the user declares about DATA, where the conventions do not settle it."""

import codecs
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from pcir.data.conventions import HEADINGS
from pcir.data.labels import Normal
from pcir.errors import InputError

Columns = str | Mapping[str, str] | None


@dataclass(frozen=True, kw_only=True)
class Declared:
    """How to read DATA. A public call makes one from its keywords, and passes it on whole.

    Attributes:
        layout: What each level of a folder means, such as "site/slide/label".
        columns: A table's heading for each role, as a mapping or as "label=has_mets,site=lab". An
            empty heading says that no column has that role.
        encoding: A text table's encoding, if it is not UTF-8.
        normal: The normal classes, as a list or with commas between. The others are anomalous.
        all_normal: All of DATA is normal tissue.
        split: The splits to take: names with commas between, or "all".
        slide_folder: Where the slides are that a table names by id.
        annotations: The folder in which slides' annotation files are found by name.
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
        self.codec()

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

    def codec(self) -> str:
        """Return the name of the codec that reads a text table. UTF-8 may begin with a mark."""
        name = self.encoding or "utf-8"
        try:
            "a".encode(name)  # Unlike a look-up, this refuses codecs that are not for text.
        except (LookupError, ValueError):
            raise InputError(
                f'--encoding "{name[:80]}" is no text encoding. Use one such as cp1250 or utf-16.'
            ) from None
        return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


UNDECLARED = Declared()
