"""How well a bundle does on labelled data, measured through the scorer that is served."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from pcir.display import Frame, Plot, Tabular, TextTable, data_frame, number
from pcir.errors import InputError
from pcir.evaluation import plots
from pcir.evaluation.baseline import baseline_verdict, beats_baseline, best_baseline
from pcir.evaluation.cases import Case, case_items, patient_cases, slide_cases
from pcir.evaluation.metrics import MIN_SLIDES, Figures, columns, figures_of, units_of_rarer
from pcir.evaluation.outcomes import Outcome, by_site, calibrated_on, labelled, patch_items
from pcir.scorer import Scorer

FORMAT_VERSION = 3
ALL_SITES = "all sites"
_RANKING = ("auroc", "specificity_at_90", "specificity_at_95")
_HEADINGS = {
    "auroc": ("AUROC", ".3f"),
    "average_precision": ("AP", ".3f"),
    "baseline_auroc": ("Baseline", ".3f"),
    "specificity_at_90": ("Spec. at 90% sens.", ".1%"),
    "specificity_at_95": ("at 95%", ".1%"),
    "set_aside_at_95": ("Set aside at 95% sens.", ".0%"),
    "false_alarm_rate": ("False-positive rate", ".1%"),
    "sensitivity": ("Sensitivity", ".1%"),
    "specificity": ("Specificity", ".1%"),
}
_TABLES = [
    ("patches", "Ranking of {}", [*_RANKING, "average_precision", "baseline_auroc"]),
    ("patches", "Flagged {}, with {} of normal ones promised", ["false_alarm_rate", "sensitivity"]),
    ("slides", "Ranking of {}", ["auroc", "set_aside_at_95"]),
    ("slides", "Flagged {}, with {} of normal ones promised", ["sensitivity", "specificity"]),
    ("patients", "Ranking of {}", ["auroc", "set_aside_at_95"]),
    ("patients", "Flagged {}, with {} of normal slides promised", ["sensitivity", "specificity"]),
]


@dataclass(frozen=True, kw_only=True)
class Metrics(Figures):
    """The figures of a site's patches, or of all sites'.

    Attributes:
        fitted, repeated: Patches that the model was fitted on, and repeats of an earlier one.
        withheld: Rows whose labels would bias the figures, and so do not count, by reason.
        missed_as: Anomalous patches that could never be flagged, by cause, such as `background`.
        interval_basis: What the intervals resample. On patches they are too narrow.
        interval_slides: On slides, how many patients or slides hold the rarer label.
        baseline: The colour statistic with the highest AUROC on these patches.
        slides, patients: The figures of whole slides and patients, where DATA names them.
    """

    unlabelled: int
    background: int
    rejected: int
    resized: int
    fitted: int
    repeated: int
    withheld: dict[str, int]
    missed_as: dict[str, int]
    calibrated: bool
    interval_basis: Literal["slides", "patches"] | None
    interval_slides: int | None
    baseline: str | None = None
    baseline_auroc: float | None = None
    beats_baseline: bool | None = None
    slides: Figures | None
    patients: Figures | None


@dataclass(frozen=True, kw_only=True)
class Evaluation(Tabular):
    """A model's figures on labelled data.

    Attributes:
        at_chance: Whether the model's own check found it no better than chance.
        thresholds: The score above which each site's patches are flagged.
        skipped: Files in DATA that were not taken as patches, by reason.
        may_be_fitted: Training sites among `sites`, if the bundle does not record its patches.
        calibrated_on: For a site whose threshold these very patches set, about how many did.
    """

    name: str
    model: str
    revision: str
    at_chance: bool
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

    def to_pandas(self, by: Literal["site", "patient", "slide", "patch"] = "site") -> Frame:
        """Return a row for each site, or for each patient, slide or patch with its label."""
        if by == "site":
            return data_frame(({"site": s} | asdict(m) for s, m in self.sites.items()), "site")
        if by in ("patient", "slide"):
            return data_frame(map(asdict, self.slides if by == "slide" else self.patients))
        if by == "patch":
            return data_frame(map(_patch_record, self.outcomes))
        raise InputError(f'by is "{by}". Use "site", "patient", "slide" or "patch".')

    def plot(self) -> Plot:
        """Draw each site's ROC curve and score histogram. Needs matplotlib."""
        return plots.roc_and_scores({"model": (self.outcomes, self.thresholds)})

    def tables(self) -> dict[str, TextTable]:
        """Return the figures of patches, slides and patients, with 95% intervals in brackets."""
        sites = self.sites | ({ALL_SITES: self.overall} if len(self.sites) > 1 else {})
        return figure_tables(sites, f"{self.promised_false_alarm_rate:.1%}")

    def verdicts(self) -> list[str]:
        """Say for each site how the model stands to the baseline, and to the promised rate."""
        return [
            f"{site}: the model {baseline_verdict(own.auroc, own.baseline_auroc, own.baseline)}."
            for site, own in self.sites.items()
            if own.auroc is not None and own.baseline_auroc is not None and own.baseline
        ] + self.broken_promises()

    def broken_promises(self) -> list[str]:
        """Name each false-positive rate whose whole interval is above the promised one."""
        promised = self.promised_false_alarm_rate
        return [
            f"{site}: it flags {own.false_alarm_rate:.1%} of normal {unit}, clearly more than the "
            f"{promised:.1%} promised."
            for site, patches in self.sites.items()
            for unit, own in (("patches", patches), ("slides", patches.slides))
            if own and (own.false_alarm_rate_interval or (0, 1))[0] > promised
        ]

    def caveats(self) -> list[str]:
        """Say what makes the figures less than they seem, and what was left out of them."""
        sites, total = self.sites.items(), self.overall
        of_sites = {
            "Not calibrated, so the false-positive rate may be far from the promised": [
                site for site, own in sites if not own.calibrated
            ],
            "The model does not record its patches, and was trained at": self.may_be_fitted,
            "These patches set the threshold, and so meet its rate": self.calibrated_on,
            "Intervals are too narrow, since they need a slide's id on every row": [
                site for site, own in sites if own.interval_basis == "patches"
            ],
            f"Intervals may be too narrow, with a label on fewer than {MIN_SLIDES} slides": [
                site for site, own in sites if 0 < (own.interval_slides or 0) < MIN_SLIDES
            ],
        }
        counts = {
            "Patches that are training data, which flatters the model": sum(
                o.fitted for o in labelled(self.outcomes)
            ),
            **{f"Labels ignored without --force, as {why}": n for why, n in total.withheld.items()},
            **{f"Anomalous patches missed, as {why}": n for why, n in total.missed_as.items()},
            "Rows left out as unreadable": total.rejected,
            "Rows with no label, which count only for their slide": total.unlabelled,
            "Rows that repeat another's pixels": total.repeated,
            "Patches resized to the model's input": total.resized,
            **{f"Passed over, as {why}": count for why, count in self.skipped.items()},
        }
        return [
            *["By its own check it is no better than chance, and needs --force."] * self.at_chance,
            *sorted({s.no_verdict for s in self.slides if s.no_verdict and s.label is not None}),
            *(f"{what}: {', '.join(where)}." for what, where in of_sites.items() if where),
            *(f"{what}: {count:,}." for what, count in counts.items() if count),
        ]

    def notes(self) -> list[str]:
        """Return the verdicts and the caveats."""
        return self.verdicts() + self.caveats()


def summarise(
    scorer: Scorer, outcomes: Sequence[Outcome], skipped: Mapping[str, int] | None = None
) -> Evaluation:
    """Measure what `score_rows` gave."""
    bundle, sites, slides = scorer.bundle, by_site(outcomes), slide_cases(outcomes, scorer)
    measured = {s: _measure(own, [c for c in slides if c.site == s]) for s, own in sites.items()}
    trained_at = [site for site, counts in bundle.metadata.data.sites.items() if counts.fitted]
    return Evaluation(
        name=bundle.metadata.name or bundle.path.resolve().name,
        model=bundle.model,
        revision=bundle.revision,
        at_chance=bundle.metadata.check.at_chance,
        promised_false_alarm_rate=scorer.false_alarm_rate,
        sites=measured,
        overall=measured[min(sites)] if len(sites) == 1 else _measure(outcomes, slides),
        thresholds={s: bundle.calibration.of(s).threshold(scorer.false_alarm_rate) for s in sites},
        skipped=dict(skipped or {}),
        may_be_fitted=[site for site in sites if site in trained_at and not bundle.fitted_hashes()],
        calibrated_on=calibrated_on(outcomes, bundle.calibration),
        slides=slides,
        patients=patient_cases(slides),
        outcomes=outcomes,
    )


def figure_tables(rows: Mapping[str, Metrics], promised: str) -> dict[str, TextTable]:
    """Lay out the figures of patches, slides and patients, leaving out the rows that have none."""
    tables: dict[str, TextTable] = {}
    for unit, title, names in _TABLES:
        header = ["Site", "Normal", "Anomalous", *(_HEADINGS[name][0] for name in names)]
        for row, metrics in rows.items():
            figures = metrics if unit == "patches" else getattr(metrics, unit)
            if figures and any((own := vars(figures))[name] is not None for name in names):
                cells = (number(own[n], _HEADINGS[n][1], own.get(f"{n}_interval")) for n in names)
                table = tables.setdefault(title.format(unit, promised), [header])
                table.append([row, f"{own['normal']:,}", f"{own['anomalous']:,}", *cells])
    return tables


def _measure(outcomes: Sequence[Outcome], slides: Sequence[Case]) -> Metrics:
    known, items = labelled(outcomes), patch_items(outcomes)
    figures, (_, labels, units) = figures_of(items), columns(items)
    statuses = Counter(outcome.result.status for outcome in outcomes)
    withheld = Counter(outcome.withheld for outcome in outcomes if outcome.withheld)
    missed = (o for o in known if o.row.label and o.result.status != "ok")
    has_ids = all(item.unit for item in items)
    of_slides, of_patients = case_items(slides), case_items(patient_cases(slides))
    measured = Metrics(
        **vars(figures),
        unlabelled=len(outcomes) - len(known) - statuses["rejected"] - withheld.total(),
        background=statuses["background"],
        rejected=statuses["rejected"],
        resized=sum((o.result.message or "").startswith("resized from") for o in outcomes),
        fitted=sum(outcome.fitted for outcome in outcomes),
        repeated=sum(outcome.repeated for outcome in outcomes),
        withheld=dict(withheld),
        missed_as=dict(Counter(o.row.unscored or o.result.status for o in missed)),
        calibrated=all(outcome.result.calibrated for outcome in outcomes),
        interval_basis=None if not items else "slides" if has_ids else "patches",
        interval_slides=units_of_rarer(labels, units) if items and has_ids else None,
        slides=figures_of(of_slides) if of_slides else None,
        patients=figures_of(of_patients) if of_patients else None,
    )
    if figures.auroc is None:
        return measured
    name, auroc, _ = best_baseline(np.array([outcome.colours for outcome in known]), labels)
    beats = beats_baseline(figures.auroc, auroc)
    return replace(measured, baseline=name, baseline_auroc=auroc, beats_baseline=beats)


def _patch_record(outcome: Outcome) -> dict[str, Any]:
    row, result = outcome.row, outcome.result
    given = {name: getattr(row, name) for name in ("path", "site", "patient", "slide", "label")}
    found = ("status", "score", "p_value", "is_anomaly", "calibrated", "message")
    return given | {name: getattr(result, name) for name in found} | {"fitted": outcome.fitted}
