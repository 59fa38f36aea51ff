"""A finished run as its caller sees it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pcir.batch.summary import BatchSummary, drift_lines
from pcir.batch.tables import read_table
from pcir.data.urls import Location
from pcir.display import Tabular, TextTable

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class ScoredTable(BatchSummary, Tabular):
    """The table that `pcir.score` wrote, with each site's counts and drift report.

    Attributes:
        out: The table's path or URL.
        skipped: Files in DATA that were not taken as patches, by reason.
    """

    out: Location
    model: str
    revision: str
    skipped: dict[str, int]

    def to_pandas(self) -> "DataFrame":
        """Read the table, with names exactly as DATA gave them."""
        with self.out.open("rb") as file:
            return read_table(file, self.out.suffix)

    def tables(self) -> dict[str, TextTable]:
        """Return each site's counts and drift state."""
        rows = [["site", "ok", "background", "rejected", "flagged", "calibrated", "drift"]]
        for name, site in self.sites.items():
            share = f" ({site.flagged / site.ok:.1%})" if site.ok else ""
            causes = f" ({', '.join(site.drift.causes)})" if site.drift.causes else ""
            counts = [f"{count:,}" for count in (site.ok, site.background, site.rejected)]
            own = "yes" if site.calibrated else "no"
            rows.append([name, *counts, f"{site.flagged:,}{share}", own, site.drift.state + causes])
        return {"": rows}

    def notes(self) -> list[str]:
        """Return drift's figures, what was written, and what was resized or left out."""
        sites = self.sites.values()
        resumed = f", {self.resumed:,} of them from an interrupted run" if self.resumed else ""
        noun = "row" if self.rows == 1 else "rows"
        notes = [
            *drift_lines(self),
            f"Wrote {self.rows:,} {noun} to {self.out}{resumed}, by revision {self.revision}.",
            *(f"Passed over, as {why}: {count:,}." for why, count in self.skipped.items() if count),
        ]
        if resized := sum(site.resized for site in sites):
            notes.append(f"Patches resized to the model's input: {resized:,}.")
        if any(site.rejected for site in sites):
            notes.append('The column "message" says why each rejected patch could not be scored.')
        if not all(site.calibrated for site in sites):
            notes.append(
                "At a site that is not calibrated, the false-positive rate may not hold. "
                "Name a known site with --site, or add one with `pcir calibrate`."
            )
        return notes
