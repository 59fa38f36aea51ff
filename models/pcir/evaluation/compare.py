"""Two models on the same patches, to decide whether one should replace the other."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from pcir.data import Row
from pcir.display import Tabular, TextTable, data_frame, number
from pcir.errors import InputError
from pcir.evaluation import plots
from pcir.evaluation.baseline import baseline_verdict
from pcir.evaluation.evaluate import ALL_SITES
from pcir.evaluation.metrics import Interval, auroc_difference_interval, sensitivity_at
from pcir.evaluation.outcomes import (
    Outcome,
    by_site,
    calibrated_on,
    calibration_notes,
    labelled,
    resampling_units,
    score_rows,
    scores_and_labels,
)
from pcir.evaluation.site_metrics import Metrics, narrow_intervals, patch_metrics
from pcir.progress import track
from pcir.scorer import Scorer

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FORMAT_VERSION = 1
MATCHED_RATES = (0.01, 0.05, 0.10)


@dataclass(frozen=True)
class ComparedModel:
    """Which model A or B is, and by site how many of the compared patches set its threshold."""

    name: str
    model: str
    revision: str
    false_alarm_rate: float
    calibrated_on: dict[str, int]


@dataclass(frozen=True)
class MatchedSensitivity:
    """Each model's sensitivity at the threshold that gives it this false-positive rate here."""

    false_positive_rate: float
    a: float
    b: float


@dataclass(frozen=True, kw_only=True)
class PairedMetrics:
    """Both models' figures on the patches that both could score.

    Attributes:
        auroc_difference: B's AUROC minus A's. Its 95% interval resamples `a.interval_basis`.
        only_a, only_b: Patches that this model flags and the other does not.
    """

    patches: int
    only_a: int
    only_b: int
    auroc_difference: float | None = None
    auroc_difference_interval: Interval | None = None
    matched_sensitivity: list[MatchedSensitivity] = field(default_factory=list)
    a: Metrics
    b: Metrics


@dataclass(frozen=True, kw_only=True)
class Disagreement:
    """A patch that one model flags and the other does not."""

    path: str
    site: str
    slide: str | None
    label: bool | None
    flagged_by: Literal["a", "b"]
    p_value_a: float | None
    p_value_b: float | None


@dataclass(frozen=True, kw_only=True)
class Comparison(Tabular):
    """Model B, the candidate, against model A.

    Attributes:
        left_out: Rows that one of the models could not score.
        disagreements: In the order of DATA.
    """

    a: ComparedModel
    b: ComparedModel
    sites: dict[str, PairedMetrics]
    overall: PairedMetrics
    left_out: int
    disagreements: list[Disagreement] = field(repr=False)
    outcomes: tuple[Sequence[Outcome], Sequence[Outcome]] = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what `pcir compare --json` prints."""
        fields = asdict(replace(self, outcomes=((), ())))
        del fields["outcomes"]
        return {"format_version": FORMAT_VERSION, **fields, "notes": self.notes()}

    def to_pandas(self, by: Literal["site", "disagreement"] = "site") -> "DataFrame":
        """Return a row for each site, or for each patch on which the models disagree."""
        match by:
            case "site":
                return data_frame(({"site": s} | asdict(m) for s, m in self.sites.items()), "site")
            case "disagreement":
                return data_frame(map(asdict, self.disagreements))
        raise InputError(f'by is "{by}". Use "site" or "disagreement".')

    def plot(self) -> "Figure":
        """Draw both ROC curves, and each patch's p-value under both models. Needs matplotlib."""
        return plots.two_models(*self.outcomes, (self.a.false_alarm_rate, self.b.false_alarm_rate))

    def tables(self) -> dict[str, TextTable]:
        """Return the figures by site, with 95% intervals in brackets."""
        named = [*self.sites.items(), *[(ALL_SITES, self.overall)] * (len(self.sites) > 1)]
        tables = {"Models": [["", "Name", "Model", "Revision", "Promised rate"]]}
        for letter, own in (("A", self.a), ("B", self.b)):
            rate = f"{own.false_alarm_rate:.1%}"
            tables["Models"].append([letter, own.name, own.model[:12], own.revision, rate])
        if ranked := [(site, own) for site, own in named if own.auroc_difference is not None]:
            tables["AUROC"] = _auroc_table(ranked)
            tables["Sensitivity at matched false-positive rates, A → B"] = _matched_table(ranked)
        return tables | {"At each model's own threshold, A → B": _flagged_table(named)}

    def verdicts(self) -> list[str]:
        """Say for each site whether the interval tells the two models apart."""
        return [
            f"{site}: {_verdict(*own.auroc_difference_interval)}."
            for site, own in self.sites.items()
            if own.auroc_difference_interval
        ]

    def caveats(self) -> list[str]:
        """Say what a switch would lose, and what makes the figures less than they seem."""
        notes = []
        if lost := [
            s for s, own in self.sites.items() if own.a.calibrated and not own.b.calibrated
        ]:
            notes.append(f"Calibrated in A and not in B: {', '.join(lost)}. Run `pcir calibrate`.")
        for site, own in self.sites.items():
            b = own.b
            if not b.beats_baseline and b.baseline and b.baseline_auroc and b.auroc is not None:
                notes.append(
                    f"{site}: B {baseline_verdict(b.auroc, b.baseline_auroc, b.baseline)}."
                )
        for letter, metrics in (("A", self.overall.a), ("B", self.overall.b)):
            if metrics.fitted:
                notes.append(
                    f"{metrics.fitted:,} of these patches are {letter}'s training data, which "
                    "flatters it."
                )
        notes += calibration_notes(self.a.calibrated_on, "A's")
        notes += calibration_notes(self.b.calibrated_on, "B's")
        if self.overall.auroc_difference is None:
            notes.append("Without both normal and anomalous labels, only verdicts are compared.")
        notes += narrow_intervals({site: own.a for site, own in self.sites.items()})
        if self.left_out:
            notes.append(f"Rows left out, as a model could not score them: {self.left_out:,}.")
        return notes

    def notes(self) -> list[str]:
        """Return the verdicts and the caveats."""
        return self.verdicts() + self.caveats()


def compare_rows(a: Scorer, b: Scorer, rows: Sequence[Row]) -> Comparison:
    """Score rows with both models, and compare them on those that both could score."""
    pairs = zip(
        score_rows(a, track(rows, "Scoring with A")),
        score_rows(b, track(rows, "Scoring with B")),
        strict=True,
    )
    scored = [pair for pair in pairs if all(o.result.score is not None for o in pair)]
    if not scored:
        raise InputError(f"None of DATA's {len(rows):,} rows can be scored by both models.")
    of_a, of_b = zip(*scored, strict=True)
    sites_of_b = by_site(of_b)
    return Comparison(
        a=_identify(a, of_a),
        b=_identify(b, of_b),
        sites={site: _paired(own, sites_of_b[site]) for site, own in by_site(of_a).items()},
        overall=_paired(of_a, of_b),
        left_out=len(rows) - len(scored),
        disagreements=[
            _disagreement(*pair)
            for pair in scored
            if pair[0].result.is_anomaly != pair[1].result.is_anomaly
        ],
        outcomes=(of_a, of_b),
    )


def flagged_only_by(one: Sequence[Outcome], other: Sequence[Outcome]) -> list[Outcome]:
    """Return those of one model's outcomes that are flagged where the other model's are not."""
    pairs = zip(one, other, strict=True)
    return [own for own, theirs in pairs if own.result.is_anomaly and not theirs.result.is_anomaly]


def _identify(scorer: Scorer, outcomes: Sequence[Outcome]) -> ComparedModel:
    bundle = scorer.bundle
    name = bundle.metadata.name or bundle.path.resolve().name
    overlap = calibrated_on(outcomes, bundle.calibration)
    return ComparedModel(name, bundle.model, bundle.revision, scorer.false_alarm_rate, overlap)


def _paired(a: Sequence[Outcome], b: Sequence[Outcome]) -> PairedMetrics:
    paired = PairedMetrics(
        patches=len(a),
        only_a=len(flagged_only_by(a, b)),
        only_b=len(flagged_only_by(b, a)),
        a=patch_metrics(a),
        b=patch_metrics(b),
    )
    if paired.a.auroc is None or paired.b.auroc is None:
        return paired
    (of_a, labels), (of_b, _) = scores_and_labels(labelled(a)), scores_and_labels(labelled(b))
    units, _ = resampling_units(labelled(a))
    return replace(
        paired,
        auroc_difference=paired.b.auroc - paired.a.auroc,
        auroc_difference_interval=auroc_difference_interval(of_a, of_b, labels, units),
        matched_sensitivity=[
            MatchedSensitivity(rate, *(sensitivity_at(s, labels, rate) for s in (of_a, of_b)))
            for rate in MATCHED_RATES
        ],
    )


def _disagreement(a: Outcome, b: Outcome) -> Disagreement:
    return Disagreement(
        path=a.row.path,
        site=a.row.site,
        slide=a.row.slide,
        label=a.row.label,
        flagged_by="a" if a.result.is_anomaly else "b",
        p_value_a=a.result.p_value,
        p_value_b=b.result.p_value,
    )


def _verdict(low: float, high: float) -> str:
    if low > 0:
        return "B ranks patches better than A"
    return "B ranks patches WORSE than A" if high < 0 else "neither ranks patches clearly better"


def _change(a: float | None, b: float | None) -> str:
    return "–" if a is None and b is None else f"{number(a, '.1%')} → {number(b, '.1%')}"


def _auroc_table(named: Sequence[tuple[str, PairedMetrics]]) -> TextTable:
    return [["Site", "Normal", "Anomalous", "A", "B", "B − A", "Baseline"]] + [
        [
            site,
            f"{own.a.normal:,}",
            f"{own.a.anomalous:,}",
            number(own.a.auroc),
            number(own.b.auroc),
            number(own.auroc_difference, "+.3f", own.auroc_difference_interval),
            number(own.b.baseline_auroc),
        ]
        for site, own in named
    ]


def _matched_table(named: Sequence[tuple[str, PairedMetrics]]) -> TextTable:
    return [["Site", *(f"At {rate:.0%}" for rate in MATCHED_RATES)]] + [
        [site, *(_change(at.a, at.b) for at in own.matched_sensitivity)] for site, own in named
    ]


def _flagged_table(named: Sequence[tuple[str, PairedMetrics]]) -> TextTable:
    header = [
        "Site",
        "False-positive rate",
        "Sensitivity",
        "Patches",
        "Only A flags",
        "Only B flags",
    ]
    return [header] + [
        [
            site,
            _change(own.a.false_alarm_rate, own.b.false_alarm_rate),
            _change(own.a.sensitivity, own.b.sensitivity),
            *(f"{count:,}" for count in (own.patches, own.only_a, own.only_b)),
        ]
        for site, own in named
    ]
