"""How well a bundle does on labelled data, measured through the scorer that is served."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from pcir.display import Tabular, TextTable, data_frame, number
from pcir.errors import InputError
from pcir.evaluation import plots
from pcir.evaluation.baseline import baseline_verdict
from pcir.evaluation.cases import Case, CaseMetrics, patient_cases, slide_cases, verdict_notes
from pcir.evaluation.outcomes import Outcome, by_site, calibrated_on, calibration_notes, labelled
from pcir.evaluation.site_metrics import Metrics, label_notes, measure_outcomes, narrow_intervals
from pcir.scorer import Scorer

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FORMAT_VERSION = 3
ALL_SITES = "all sites"


@dataclass(frozen=True, kw_only=True)
class Evaluation(Tabular):
    """A model's figures on labelled data.

    Attributes:
        sites, overall: The figures of each site, and of all together.
        thresholds: The score above which each site's patches are flagged.
        skipped: Files in DATA that were not taken as patches, by reason.
        may_be_fitted: Training sites among `sites`, if the bundle does not record its patches.
        calibrated_on: For a site whose threshold these very patches set, about how many did.
    """

    name: str | None
    model: str
    revision: str
    promised_false_alarm_rate: float
    sites: dict[str, Metrics]
    overall: Metrics
    thresholds: dict[str, float]
    skipped: dict[str, int]
    may_be_fitted: list[str]
    calibrated_on: dict[str, int]
    slides: list[Case] = field(repr=False)
    patients: list[Case] = field(repr=False)
    outcomes: Sequence[Outcome] = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what `pcir evaluate --json` prints."""
        fields = asdict(replace(self, outcomes=()))
        del fields["outcomes"]
        return {"format_version": FORMAT_VERSION, **fields, "notes": self.notes()}

    def to_pandas(self, by: Literal["site", "patient", "slide", "patch"] = "site") -> "DataFrame":
        """Return a row for each site, or for each patient, slide or patch with its label."""
        match by:
            case "site":
                return data_frame(({"site": s} | asdict(m) for s, m in self.sites.items()), "site")
            case "patient" | "slide":
                return data_frame(map(asdict, self.slides if by == "slide" else self.patients))
            case "patch":
                return data_frame(map(_patch_record, self.outcomes))
        raise InputError(f'by is "{by}". Use "site", "patient", "slide" or "patch".')

    def plot(self) -> "Figure":
        """Draw each site's ROC curve and score histogram. Needs matplotlib."""
        return plots.roc_and_scores(self.outcomes, self.thresholds)

    def tables(self) -> dict[str, TextTable]:
        """Return the figures of patches, slides and patients, with 95% intervals in brackets."""
        named = [*self.sites.items(), *[(ALL_SITES, self.overall)] * (len(self.sites) > 1)]
        promised = f"{self.promised_false_alarm_rate:.1%}"
        tables = {
            "Ranking of patches": _ranking_table(named),
            f"Flagged patches, with {promised} of normal ones promised": _flagged_table(named),
        }
        for unit in ("slides", "patients"):
            cases = [(site, getattr(own, unit)) for site, own in named if getattr(own, unit)]
            if any(own.auroc is not None for _, own in cases):
                tables[f"Ranking of {unit}"] = _case_table(cases)
            if judged := [
                c for c in cases if c[1].sensitivity_interval or c[1].specificity_interval
            ]:
                title = f"Flagged {unit}, with {promised} of normal slides promised"
                tables[title] = _verdict_table(judged)
        return tables

    def verdicts(self) -> list[str]:
        """Say for each site how the model stands to the baseline, and to the promised rate."""
        return [
            f"{site}: the model {baseline_verdict(own.auroc, own.baseline_auroc, own.baseline)}."
            for site, own in self.sites.items()
            if own.auroc is not None and own.baseline_auroc is not None and own.baseline
        ] + self.broken_promises()

    def broken_promises(self) -> list[str]:
        """Name each false-positive rate whose whole interval is above the promised one."""
        promised, broken = self.promised_false_alarm_rate, []
        for site, own in self.sites.items():
            rates = {
                "patches": (own.false_alarm_rate, (own.false_alarm_rate_interval or (0, 1))[0])
            }
            if (slides := own.slides) and slides.specificity_interval:
                rates["slides"] = 1 - (slides.specificity or 0), 1 - slides.specificity_interval[1]
            broken += [
                f"{site}: it flags {rate:.1%} of normal {unit}, clearly more than the "
                f"{promised:.1%} promised."
                for unit, (rate, at_least) in rates.items()
                if at_least > promised
            ]
        return broken

    def caveats(self) -> list[str]:
        """Say what makes the figures less than they seem, and what was left out of them."""
        overall, notes = self.overall, label_notes(self.overall)
        if fitted := sum(outcome.fitted for outcome in labelled(self.outcomes)):
            notes.append(
                f"{fitted:,} of these patches are training data, which flatters the model."
            )
        elif self.may_be_fitted:
            notes.append(
                f"The model was trained at {', '.join(self.may_be_fitted)}, and does not record "
                "on which patches. Any training data among these flatters it."
            )
        notes += calibration_notes(self.calibrated_on, "the")
        notes += [
            f"{site} is not calibrated, so its false-positive rate may be far from the promised."
            for site, own in self.sites.items()
            if not own.calibrated
        ]
        notes += verdict_notes(self.slides) + narrow_intervals(self.sites)
        counts = {
            "Rows left out as unreadable": overall.rejected,
            "Rows with no label, which count only for their slide": overall.unlabelled,
            "Rows that repeat another's pixels": overall.repeated,
            "Patches resized to the model's input": overall.resized,
            **{f"Passed over, as {reason}": count for reason, count in self.skipped.items()},
        }
        return notes + [f"{what}: {count:,}." for what, count in counts.items() if count]

    def notes(self) -> list[str]:
        """Return the verdicts and the caveats."""
        return self.verdicts() + self.caveats()


def summarise(
    scorer: Scorer, outcomes: Sequence[Outcome], skipped: Mapping[str, int] | None = None
) -> Evaluation:
    """Measure what `score_rows` gave."""
    bundle, sites = scorer.bundle, by_site(outcomes)
    slides = slide_cases(outcomes, scorer)
    overall = measure_outcomes(outcomes, slides)
    if not (overall.normal or overall.anomalous or overall.slides):
        raise InputError(
            f"DATA has no readable, labelled patch ({overall.unlabelled} have no label and "
            f"{overall.rejected} cannot be read). Add a `label` column, or use `pcir score`."
        )
    trained_at = bundle.metadata.data.sites if bundle.fitted_hashes() is None else {}
    return Evaluation(
        name=bundle.metadata.name,
        model=bundle.model,
        revision=bundle.revision,
        promised_false_alarm_rate=scorer.false_alarm_rate,
        sites={
            site: measure_outcomes(own, [s for s in slides if s.site == site])
            if len(sites) > 1
            else overall
            for site, own in sites.items()
        },
        overall=overall,
        thresholds={s: bundle.calibration.of(s).threshold(scorer.false_alarm_rate) for s in sites},
        skipped=dict(skipped or {}),
        may_be_fitted=[site for site in sites if site in trained_at],
        calibrated_on=calibrated_on(outcomes, bundle.calibration),
        slides=slides,
        patients=patient_cases(slides),
        outcomes=outcomes,
    )


def _patch_record(outcome: Outcome) -> dict[str, Any]:
    row, result = outcome.row, outcome.result
    given = {name: getattr(row, name) for name in ("path", "site", "patient", "slide", "label")}
    found = ("status", "score", "p_value", "is_anomaly", "calibrated", "message")
    return given | {name: getattr(result, name) for name in found} | {"fitted": outcome.fitted}


_RANKING = ["Site", "Normal", "Anomalous", "AUROC", "Spec. at 90% sens.", "at 95%"]


def _ranking_cells(site: str, own: Metrics | CaseMetrics) -> list[str]:
    return [
        site,
        f"{own.normal:,}",
        f"{own.anomalous:,}",
        number(own.auroc, ".3f", own.auroc_interval),
        number(own.specificity_at_90, ".1%"),
        number(own.specificity_at_95, ".1%"),
    ]


def _ranking_table(named: Sequence[tuple[str, Metrics]]) -> TextTable:
    return [[*_RANKING, "AP", "Baseline"]] + [
        [*_ranking_cells(site, own), number(own.average_precision), number(own.baseline_auroc)]
        for site, own in named
    ]


def _case_table(named: Sequence[tuple[str, CaseMetrics]]) -> TextTable:
    return [[*_RANKING, "Set aside at 95% sens."]] + [
        [
            *_ranking_cells(site, own),
            number(own.set_aside_at_95, ".0%", own.set_aside_at_95_interval),
        ]
        for site, own in named
    ]


def _verdict_table(named: Sequence[tuple[str, CaseMetrics]]) -> TextTable:
    return [["Site", "Sensitivity", "Specificity"]] + [
        [
            site,
            number(own.sensitivity, ".1%", own.sensitivity_interval),
            number(own.specificity, ".1%", own.specificity_interval),
        ]
        for site, own in named
    ]


def _flagged_table(named: Sequence[tuple[str, Metrics]]) -> TextTable:
    return [["Site", "False-positive rate", "Sensitivity", "Calibrated"]] + [
        [
            site,
            number(own.false_alarm_rate, ".1%", own.false_alarm_rate_interval),
            number(own.sensitivity, ".1%", own.sensitivity_interval),
            "yes" if own.calibrated else "no",
        ]
        for site, own in named
    ]
