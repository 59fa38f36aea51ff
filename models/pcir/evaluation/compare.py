"""Two models on the same patches, to decide whether one should replace the other."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from pcir.data import Row
from pcir.display import Frame, Plot, Tabular, TextTable, data_frame, number
from pcir.errors import InputError
from pcir.evaluation import metrics, plots
from pcir.evaluation.cases import case_items
from pcir.evaluation.evaluate import ALL_SITES, Evaluation, Metrics, figure_tables, summarise
from pcir.evaluation.metrics import Interval, Item, columns
from pcir.evaluation.outcomes import Outcome, patch_items, score_rows, without_biased_labels
from pcir.progress import track
from pcir.scorer import Scorer

FORMAT_VERSION = 2
MATCHED_RATES = (0.01, 0.05, 0.10)


@dataclass(frozen=True)
class PairedMetrics:
    """Both models' figures on the patches that both could score.

    Attributes:
        only_a, only_b: Patches that this model flags and the other does not.
        auroc_difference, slide_auroc_difference: B's AUROC minus A's, by patch and by slide.
        matched_sensitivity: That of `a` and of `b` at thresholds with one `false_positive_rate`.
    """

    patches: int
    only_a: int
    only_b: int
    auroc_difference: float | None
    auroc_difference_interval: Interval | None
    slide_auroc_difference: float | None
    slide_auroc_difference_interval: Interval | None
    matched_sensitivity: list[dict[str, float]]
    a: Metrics
    b: Metrics

    def differences(self) -> dict[str, tuple[float | None, Interval]]:
        """Return each difference in AUROC that could be measured, with its interval."""
        each = (
            ("patches", self.auroc_difference, self.auroc_difference_interval),
            ("slides", self.slide_auroc_difference, self.slide_auroc_difference_interval),
        )
        return {unit: (value, interval) for unit, value, interval in each if interval}


@dataclass(frozen=True, kw_only=True)
class Comparison(Tabular):
    """Model B, the candidate, against model A. `left_out` counts the rows that one cannot score."""

    a: Evaluation = field(repr=False)
    b: Evaluation = field(repr=False)
    sites: dict[str, PairedMetrics]
    overall: PairedMetrics
    left_out: int

    @property
    def disagreements(self) -> list[dict[str, Any]]:
        """Each patch that one model flags and the other does not."""
        return [
            {name: getattr(a.row, name) for name in ("path", "site", "slide", "label")}
            | {"flagged_by": "a" if a.result.is_anomaly else "b"}
            | {"p_value_a": a.result.p_value, "p_value_b": b.result.p_value}
            for a, b in zip(self.a.outcomes, self.b.outcomes, strict=True)
            if a.result.is_anomaly != b.result.is_anomaly
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return what `pcir compare --json` prints."""
        a, b = (
            {name: getattr(own, name) for name in ("name", "model", "revision", "calibrated_on")}
            | {"false_alarm_rate": own.promised_false_alarm_rate}
            for own in (self.a, self.b)
        )
        return {
            "format_version": FORMAT_VERSION,
            "a": a,
            "b": b,
            "sites": {site: asdict(own) for site, own in self.sites.items()},
            "overall": asdict(self.overall),
            "left_out": self.left_out,
            "disagreements": self.disagreements,
            "notes": self.notes(),
        }

    def to_pandas(self, by: Literal["site", "disagreement"] = "site") -> Frame:
        """Return a row for each site, or for each patch on which the models disagree."""
        if by == "site":
            return data_frame(({"site": s} | asdict(m) for s, m in self.sites.items()), "site")
        if by == "disagreement":
            return data_frame(self.disagreements)
        raise InputError(f'by is "{by}". Use "site" or "disagreement".')

    def plot(self) -> Plot:
        """Draw each site's two ROC curves, and both models' histograms. Needs matplotlib."""
        a, b = ((own.outcomes, own.thresholds) for own in (self.a, self.b))
        return plots.roc_and_scores({"A": a, "B": b})

    def tables(self) -> dict[str, TextTable]:
        """Return the figures by site."""
        sites = (self.sites | ({ALL_SITES: self.overall} if len(self.sites) > 1 else {})).items()
        rows = {f"{site}, {x}": m for site, own in sites for x, m in (("A", own.a), ("B", own.b))}
        models = (
            [letter, own.name, own.model[:12], own.revision, f"{own.promised_false_alarm_rate:.1%}"]
            for letter, own in (("A", self.a), ("B", self.b))
        )
        tables = {
            "Models": [["", "Name", "Model", "Revision", "Promised rate"], *models],
            **figure_tables(rows, "the above share"),
            "Sensitivity at matched false-positive rates, A → B": [
                ["Site", *(f"At {rate:.0%}" for rate in MATCHED_RATES)],
                *(
                    [site, *("{a:.1%} → {b:.1%}".format(**at) for at in own.matched_sensitivity)]
                    for site, own in sites
                    if own.matched_sensitivity
                ),
            ],
            "Disagreements": [
                ["Site", "Patches", "Only A flags", "Only B flags"],
                *([s, f"{m.patches:,}", f"{m.only_a:,}", f"{m.only_b:,}"] for s, m in sites),
            ],
        }
        return {title: table for title, table in tables.items() if len(table) > 1}

    def verdicts(self) -> list[str]:
        """Say for each site whether the interval tells the two models apart."""
        return [
            f"{site}: {_verdict(unit, *ends)}. B − A in AUROC: {number(value, '+.3f', ends)}."
            for site, own in self.sites.items()
            for unit, (value, ends) in own.differences().items()
        ]

    def caveats(self) -> list[str]:
        """Say what a switch would lose, and what makes the figures less than they seem."""
        a, b = self.a.caveats(), self.b.caveats()
        notes = [note for note in a if note in b] + [f"A: {note}" for note in a if note not in b]
        notes += [f"B: {note}" for note in self.b.notes() if note not in a]
        if lost := [s for s, m in self.sites.items() if m.a.calibrated and not m.b.calibrated]:
            notes.append(f"Calibrated in A and not in B: {', '.join(lost)}. Run `pcir calibrate`.")
        if self.left_out:
            notes.append(f"Rows left out, as a model could not score them: {self.left_out:,}.")
        return notes

    def notes(self) -> list[str]:
        """Return the verdicts and the caveats."""
        return self.verdicts() + self.caveats()


def compare_rows(a: Scorer, b: Scorer, rows: Sequence[Row], *, force: bool = False) -> Comparison:
    """Score rows with both models, and compare them on those that both could score."""
    each = [score_rows(scorer, track(rows, "Scoring")) for scorer in (a, b)]
    pairs = [p for p in zip(*each, strict=True) if all(o.result.score is not None for o in p)]
    if not pairs:
        raise InputError(f"None of DATA's {len(rows):,} rows can be scored by both models.")
    each = [list(own) for own in zip(*pairs, strict=True)]
    first, second = map(summarise, (a, b), each if force else without_biased_labels(*each))
    return Comparison(
        a=first,
        b=second,
        sites={site: _paired((first, second), site) for site in first.sites},
        overall=_paired((first, second), None),
        left_out=len(rows) - len(pairs),
    )


def flagged_only_by(one: Sequence[Outcome], other: Sequence[Outcome]) -> list[Outcome]:
    """Return those of one model's outcomes that are flagged where the other model's are not."""
    pairs = zip(one, other, strict=True)
    return [own for own, theirs in pairs if own.result.is_anomaly and not theirs.result.is_anomaly]


def _paired(both: Sequence[Evaluation], site: str | None) -> PairedMetrics:
    a, b = ([o for o in each.outcomes if site in (None, o.row.site)] for each in both)
    slides = (case_items([s for s in each.slides if site in (None, s.site)]) for each in both)
    figures = [each.overall if site is None else each.sites[site] for each in both]
    patches, matched = (patch_items(a), patch_items(b)), []
    for rate in MATCHED_RATES if figures[0].auroc is not None else ():
        of_a, of_b = (metrics.sensitivity_at(*columns(own)[:2], rate) for own in patches)
        matched.append({"false_positive_rate": rate, "a": of_a, "b": of_b})
    counts = len(a), len(flagged_only_by(a, b)), len(flagged_only_by(b, a))
    return PairedMetrics(*counts, *_difference(*patches), *_difference(*slides), matched, *figures)


def _difference(a: Sequence[Item], b: Sequence[Item]) -> tuple[float | None, Interval | None]:
    (of_a, labels, units), (of_b, _, _) = columns(a), columns(b)
    if labels.all() or not labels.any():
        return None, None
    interval = metrics.auroc_difference_interval(of_a, of_b, labels, units)
    return metrics.auroc(of_b, labels) - metrics.auroc(of_a, labels), interval


def _verdict(unit: str, low: float, high: float) -> str:
    if low > 0:
        return f"B ranks {unit} better than A"
    return f"B ranks {unit} WORSE than A" if high < 0 else f"neither ranks {unit} clearly better"
