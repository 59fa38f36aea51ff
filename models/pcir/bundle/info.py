"""What the public calls say of a bundle."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from pcir.bundle import CARD, Bundle
from pcir.display import Frame, data_frame


@dataclass(frozen=True, kw_only=True)
class BundleInfo:
    """A checked bundle. It prints as its model card, and goes wherever a bundle's path does.

    Attributes:
        name, created: None in a bundle of format 1.
        model: The SHA-256 of the graph.
        revision: A short hash of the graph, the calibration and the false-positive rate.
        parent: The revision that this one was calibrated or exported from.
        card: The model card, in Markdown.
        details: What `pcir inspect --json` prints.
    """

    path: Path
    name: str | None
    model: str
    revision: str
    parent: str | None
    created: datetime | None
    card: str = field(repr=False)
    details: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, bundle: Bundle, **more: Any) -> Self:
        """Describe an opened bundle. `more` is the fields that a subclass adds."""
        return cls(
            path=bundle.path,
            name=bundle.metadata.name,
            model=bundle.model,
            revision=bundle.revision,
            parent=bundle.metadata.parent,
            created=bundle.metadata.created,
            card=bundle.read(CARD).decode(),
            details=bundle.describe(),
            **more,
        )

    def to_pandas(self) -> Frame:
        """Return a row for each calibrated site, with its patches, slides and threshold."""
        sites = ({"site": site} | own for site, own in self.details["sites"].items())
        return data_frame(sites, "site").filter(["patches", "slides", "threshold"])

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return f"{self.card}\nModel: {self.model}\nRevision: {self.revision}"

    def _repr_markdown_(self) -> str:
        return self.card
