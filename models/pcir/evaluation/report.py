"""Self-contained HTML reports of an evaluation and of a comparison."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcir.bundle import NEIGHBOURS
from pcir.bundle.neighbours import Neighbours
from pcir.data import Dataset, Row, balanced_order, grouped
from pcir.errors import InputError, PcirError, require
from pcir.evaluation import plots
from pcir.evaluation.compare import Comparison, flagged_only_by
from pcir.evaluation.evaluate import Evaluation
from pcir.evaluation.explain import data_url, explain_rows
from pcir.evaluation.metrics import MIN_SLIDES
from pcir.evaluation.outcomes import Outcome, labelled
from pcir.imaging.heatmaps import RAMP
from pcir.imaging.patches import Patch
from pcir.scorer import Scorer
from pcir.storage import refuse_overwrite, write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

GALLERY = 10
EMBEDDED = 400  # Patches of each label in the t-SNE.


def check_report(report: Path, dataset: Dataset) -> None:
    """Refuse a report that cannot be written, before any time is spent on scoring."""
    for module in ("jinja2", "matplotlib", "sklearn"):
        require(module, extra="report", purpose="A report")
    if {report.suffix.lower(), report.resolve().suffix.lower()} - {".html", ".htm"}:
        raise InputError(f"--report {report} is not an HTML file. End its name with .html.")
    if report.is_dir():
        raise InputError(f"--report {report} is a folder. Name a file.")
    refuse_overwrite(report, (file for file in dataset.files if isinstance(file, Path)))
    report.parent.mkdir(parents=True, exist_ok=True)


def write_report(report: Path, page: str) -> None:
    """Replace `report` with `page`, or leave it as it was."""
    try:
        write_file(report, page.encode(errors="replace"))
    except OSError as error:
        raise PcirError(
            f"{report} cannot be written: {error.strerror}. Any earlier report is unchanged."
        ) from error
    log.info("Wrote %s", report)


def evaluation_page(evaluation: Evaluation, scorer: Scorer, data: str) -> str:
    """Render an evaluation. Its banner is this evaluation's verdict, and not training's."""
    ranked = _most_anomalous_first(o for o in evaluation.outcomes if o.result.status == "ok")
    galleries = {
        "Most anomalous": ranked,
        "Worst false positives": [
            o for o in ranked if o.row.label is False and o.result.is_anomaly
        ],
        "Worst misses": [o for o in reversed(ranked) if o.row.label and not o.result.is_anomaly],
    }
    beaten = {own.beats_baseline for own in evaluation.sites.values()}
    return _render(
        evaluation,
        title=f"Evaluation of {evaluation.name}",
        subtitle=f"Model {evaluation.model[:12]}, revision {evaluation.revision}, on {data}.",
        is_bad=False in beaten or bool(evaluation.broken_promises()),
        is_good=beaten == {True} and not (evaluation.overall.fitted or evaluation.calibrated_on),
        at_training=scorer.bundle.metadata.check.message,
        figures={
            "ROC and scores, by site": evaluation.plot(),
            "False positives against the promised rate": plots.false_positives(
                ranked, scorer.false_alarm_rate
            ),
            "Embeddings, by site": _embeddings(scorer, labelled(ranked)),
        },
        galleries=galleries,
        scorers={"": scorer},
    )


def comparison_page(comparison: Comparison, a: Scorer, b: Scorer, data: str) -> str:
    """Render a comparison, with the patches on which each model is surest against the other."""
    of_a, of_b = (evaluation.outcomes for evaluation in comparison.evaluations)
    sites = comparison.sites.values()
    intervals = [interval for own in sites for _, interval in own.differences().values()]
    is_sound = all(
        own.differences() and (own.b.interval_slides or 0) >= MIN_SLIDES for own in sites
    )
    return _render(
        comparison,
        title=f"{comparison.a.name} (A) and {comparison.b.name} (B)",
        subtitle=f"Compared on {data}.",
        is_bad=any(high < 0 for _, high in intervals),
        is_good=all(low > 0 for low, _ in intervals)
        and is_sound
        and not comparison.overall.b.fitted,
        figures={"ROC and p-values, by site": comparison.plot()},
        galleries={
            "Flagged by A only": _most_anomalous_first(flagged_only_by(of_a, of_b)),
            "Flagged by B only": _most_anomalous_first(flagged_only_by(of_b, of_a)),
        },
        scorers={"A": a, "B": b},
    )


def _render(
    result: Evaluation | Comparison,
    *,
    figures: Mapping[str, "Figure | None"],
    galleries: Mapping[str, Sequence[Outcome]],
    scorers: Mapping[str, Scorer],
    is_bad: bool,
    is_good: bool,
    **text: str,
) -> str:
    import jinja2

    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    cards = {
        title: (len(outcomes), list(_cards(scorers, [o.row for o in outcomes[:GALLERY]])))
        for title, outcomes in galleries.items()
    }
    return (
        jinja2.Environment(autoescape=True)
        .from_string(source)
        .render(
            result=result,
            tone="bad" if is_bad else "good" if is_good else "unclear",
            figures={title: data_url(plots.as_png(f)) for title, f in figures.items() if f},
            galleries=cards,
            ramp=RAMP if any(s.bundle.metadata.has_heatmap for s in scorers.values()) else None,
            **text,
        )
    )


def _most_anomalous_first(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Sort by p-value first, since the raw scores of two sites are not on one scale."""
    return sorted(outcomes, key=lambda o: (o.result.p_value, -(o.result.score or 0)))


def _embeddings(scorer: Scorer, outcomes: Sequence[Outcome]) -> "Figure | None":
    outcome_of = {id(outcome.row): outcome for outcome in outcomes}
    kinds = grouped((outcome.row for outcome in outcomes), lambda row: row.label)
    rows = [row for kind in kinds for row in balanced_order(kind)[:EMBEDDED]]
    if len(rows) < 10 or not scorer.bundle.metadata.has_embedding:
        return None
    # Read as rows, since a bare image would lose what DATA says of its scale and shape.
    patches = (scorer.prepare(row).patch for row in rows)
    vectors = scorer.embed(patch.pixels for patch in patches if isinstance(patch, Patch))
    if len(vectors) < len(rows):
        raise PcirError("DATA changed while the report was being made.")
    return plots.embeddings([outcome_of[id(row)] for row in rows], vectors)


def _cards(scorers: Mapping[str, Scorer], rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """Gather each model's result for a patch, and the pictures of one that flags it."""
    explained = []
    for scorer in scorers.values():
        kept = Neighbours(scorer.bundle) if NEIGHBOURS in scorer.bundle.metadata.files else None
        explained.append(explain_rows(scorer, rows, kept, count=2))
    for row, *own in zip(rows, *explained, strict=True):
        shown = max(own, key=lambda explanation: bool(explanation.result.is_anomaly))
        if shown.patch is None:
            raise PcirError(f"{row.path} changed while the report was being made.")
        results = {name: each.result for name, each in zip(scorers, own, strict=True)}
        yield {"row": row, "results": results, "pictures": shown.pictures()}
