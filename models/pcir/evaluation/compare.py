"""Two models on the same patches, to decide whether one should replace the other."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from pcir.data import Row
from pcir.display import Tabular, TextTable, data_frame, number
from pcir.errors import InputError
from pcir.evaluation import plots
from pcir.evaluation.baseline import baseline_verdict
from pcir.evaluation.cases import case_columns, slide_cases, verdict_notes
from pcir.evaluation.evaluate import ALL_SITES
from pcir.evaluation.metrics import Interval, auroc, auroc_difference_interval, sensitivity_at
from pcir.evaluation.outcomes import (
    Outcome,
    by_site,
    calibrated_on,
    calibration_notes,
    labelled,
    resampling_units,
    score_rows,
    scores_and_labels,
    without_biased_labels,
)
from pcir.evaluation.site_metrics import Metrics, label_notes, measure_outcomes, narrow_intervals
from pcir.progress import track
from pcir.scorer import Scorer

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FORMAT_VERSION = 2
MATCHED_RATES = (0.01, 0.05, 0.10)


@dataclass(frozen=True)
class ComparedModel:
    """Which model A or B is, and what a reader must know of it on these rows."""

    name: str
    model: str
    revision: str
    false_alarm_rate: float
    calibrated_on: dict[str, int]
    notes: list[str]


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
        slide_auroc_difference: The same by slide.
        only_a, only_b: Patches that this model flags and the other does not.
    """

    patches: int
    only_a: int
    only_b: int
    auroc_difference: float | None = None
    auroc_difference_interval: Interval | None = None
    slide_auroc_difference: float | None = None
    slide_auroc_difference_interval: Interval | None = None
    matched_sensitivity: list[MatchedSensitivity] = field(default_factory=list)
    a: Metrics
    b: Metrics

    def intervals(self) -> dict[str, Interval]:
        """Return the interval of B's AUROC minus A's, for patches and for slides."""
        each = {
            "patches": self.auroc_difference_interval,
            "slides": self.slide_auroc_difference_interval,
        }
        return {unit: interval for unit, interval in each.items() if interval}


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
        if any(own.slide_auroc_difference is not None for _, own in named):
            tables["By slide, A → B"] = _slide_table(named)
        return tables | {"At each model's own threshold, A → B": _flagged_table(named)}

    def verdicts(self) -> list[str]:
        """Say for each site whether the interval tells the two models apart."""
        return [
            f"{site}: {_verdict(unit, *interval)}."
            for site, own in self.sites.items()
            for unit, interval in own.intervals().items()
        ]

    def caveats(self) -> list[str]:
        """Say what a switch would lose, and what makes the figures less than they seem."""
        notes = label_notes(self.overall.b) + self.a.notes + self.b.notes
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
        if not self.overall.intervals():
            notes.append("Without both normal and anomalous labels, only verdicts are compared.")
        notes += narrow_intervals({site: own.a for site, own in self.sites.items()})
        if self.left_out:
            notes.append(f"Rows left out, as a model could not score them: {self.left_out:,}.")
        return notes

    def notes(self) -> list[str]:
        """Return the verdicts and the caveats."""
        return self.verdicts() + self.caveats()


def compare_rows(a: Scorer, b: Scorer, rows: Sequence[Row], *, force: bool = False) -> Comparison:
    """Score rows with both models, and compare them on those that both could score."""
    pairs = zip(
        score_rows(a, track(rows, "Scoring with A")),
        score_rows(b, track(rows, "Scoring with B")),
        strict=True,
    )
    scored = [pair for pair in pairs if all(o.result.score is not None for o in pair)]
    if not scored:
        raise InputError(f"None of DATA's {len(rows):,} rows can be scored by both models.")
    both = [list(own) for own in zip(*scored, strict=True)]
    of_a, of_b = both if force else without_biased_labels(*both)
    sites_of_b = by_site(of_b)
    return Comparison(
        a=_identify("A", a, of_a),
        b=_identify("B", b, of_b),
        sites={site: _paired(a, own, b, sites_of_b[site]) for site, own in by_site(of_a).items()},
        overall=_paired(a, of_a, b, of_b),
        left_out=len(rows) - len(scored),
        disagreements=[
            _disagreement(*pair)
            for pair in zip(of_a, of_b, strict=True)
            if pair[0].result.is_anomaly != pair[1].result.is_anomaly
        ],
        outcomes=(of_a, of_b),
    )


def flagged_only_by(one: Sequence[Outcome], other: Sequence[Outcome]) -> list[Outcome]:
    """Return those of one model's outcomes that are flagged where the other model's are not."""
    pairs = zip(one, other, strict=True)
    return [own for own, theirs in pairs if own.result.is_anomaly and not theirs.result.is_anomaly]


def _identify(letter: str, scorer: Scorer, outcomes: Sequence[Outcome]) -> ComparedModel:
    bundle, rate = scorer.bundle, scorer.false_alarm_rate
    overlap = calibrated_on(outcomes, bundle.calibration)
    notes = calibration_notes(overlap, f"{letter}'s")
    notes += [f"{letter}: {note}" for note in verdict_notes(slide_cases(outcomes, scorer))]
    if fitted := sum(outcome.fitted for outcome in labelled(outcomes)):
        notes.append(
            f"{fitted:,} of these patches are {letter}'s training data, which flatters it."
        )
    if bundle.metadata.check.at_chance:
        notes.append(
            f"{letter} is no better than chance by its check, and scores only with --force."
        )
    name = bundle.metadata.name or bundle.path.resolve().name
    return ComparedModel(name, bundle.model, bundle.revision, rate, overlap, notes)


def _paired(
    first: Scorer, a: Sequence[Outcome], second: Scorer, b: Sequence[Outcome]
) -> PairedMetrics:
    slides = slide_cases(a, first), slide_cases(b, second)
    paired = PairedMetrics(
        patches=len(a),
        only_a=len(flagged_only_by(a, b)),
        only_b=len(flagged_only_by(b, a)),
        a=measure_outcomes(a, slides[0]),
        b=measure_outcomes(b, slides[1]),
    )
    if paired.a.slides and paired.a.slides.auroc is not None:
        known = ([slide for slide in own if slide.label is not None] for own in slides)
        (of_a, labels, units), (of_b, _, _) = map(case_columns, known)
        paired = replace(
            paired,
            slide_auroc_difference=auroc(of_b, labels) - auroc(of_a, labels),
            slide_auroc_difference_interval=auroc_difference_interval(of_a, of_b, labels, units),
        )
    if paired.a.auroc is None:
        return paired
    (of_a, labels), (of_b, _) = scores_and_labels(labelled(a)), scores_and_labels(labelled(b))
    units, _ = resampling_units(labelled(a))
    return replace(
        paired,
        auroc_difference=auroc(of_b, labels) - auroc(of_a, labels),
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


def _verdict(unit: str, low: float, high: float) -> str:
    if low > 0:
        return f"B ranks {unit} better than A"
    return f"B ranks {unit} WORSE than A" if high < 0 else f"neither ranks {unit} clearly better"


def _change(a: float | None, b: float | None, form: str = ".1%") -> str:
    return "–" if a is None and b is None else f"{number(a, form)} → {number(b, form)}"


def _slide_table(named: Sequence[tuple[str, PairedMetrics]]) -> TextTable:
    header = ["Site", "Normal", "Anomalous", "AUROC", "B − A", "Sensitivity", "Specificity"]
    return [[*header, "Set aside at 95% sens."]] + [
        [
            site,
            f"{a.normal:,}",
            f"{a.anomalous:,}",
            _change(a.auroc, b.auroc, ".3f"),
            number(own.slide_auroc_difference, "+.3f", own.slide_auroc_difference_interval),
            _change(a.sensitivity, b.sensitivity),
            _change(a.specificity, b.specificity),
            _change(a.set_aside_at_95, b.set_aside_at_95),
        ]
        for site, own in named
        if (a := own.a.slides) and (b := own.b.slides)
    ]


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
