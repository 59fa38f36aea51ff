"""What `train` returns."""

from functools import cached_property
from pathlib import Path

from pcir.bundle import open_bundle
from pcir.bundle.metadata import Check, DataCounts, Metadata


class TrainedBundle(type(Path())):  # type: ignore[misc]  # Path itself is final before 3.12.
    """The path of a new bundle, with the figures of the run that made it."""

    @cached_property
    def metadata(self) -> Metadata:
        """All that the bundle records, such as `learnt_from` and the weights of its `terms`."""
        return open_bundle(self).metadata

    @property
    def check(self) -> Check:
        """The validation on held-out slides: its AUROC, interval, baseline and verdict."""
        return self.metadata.check

    @property
    def auroc(self) -> float | None:
        """The check's AUROC, or None if DATA had too few anomalies for a check."""
        return self.check.auroc

    @property
    def counts(self) -> DataCounts:
        """How many rows there were of each kind, and how each site's were used."""
        return self.metadata.data
