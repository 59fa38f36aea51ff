"""Self-contained HTML reports of an evaluation and of a comparison."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from pcir.bundle import NEIGHBOURS
from pcir.bundle.neighbours import Neighbours
from pcir.data import Dataset, Row
from pcir.errors import InputError, PcirError, require
from pcir.evaluation import plots
from pcir.evaluation.compare import Comparison, flagged_only_by
from pcir.evaluation.evaluate import Evaluation
from pcir.evaluation.explain import data_url, explain_rows
from pcir.evaluation.metrics import MIN_SLIDES
from pcir.evaluation.outcomes import Outcome, labelled
from pcir.imaging.heatmaps import RAMP
from pcir.scorer import Scorer
from pcir.storage import refuse_overwrite, write_file

log = logging.getLogger(__name__)

_HTML = {".html", ".htm"}
GALLERY = 10


def check_report(report: Path, dataset: Dataset) -> None:
    """Refuse a report that cannot be written, before any time is spent on scoring."""
    for module in ("jinja2", "matplotlib", "sklearn"):
        require(module, extra="report", purpose="A report")
    if {report.suffix.lower(), report.resolve().suffix.lower()} - _HTML or report.is_dir():
        raise InputError(f"--report {report} is not an HTML file. Name one that ends with .html.")
    refuse_overwrite(report, (file for file in dataset.files if isinstance(file, Path)))
    report.parent.mkdir(parents=True, exist_ok=True)


def report_evaluation(report: Path, evaluation: Evaluation, scorer: Scorer, data: str) -> None:
    """Write an evaluation's page. Its banner is this evaluation's verdict, and not training's."""
    ranked = _most_anomalous_first(o for o in evaluation.outcomes if o.result.status == "ok")
    mistakes = [o for o in labelled(ranked) if o.row.label != o.result.is_anomaly]
    beaten = {own.beats_baseline for own in evaluation.sites.values()}
    is_bad = False in beaten or evaluation.broken_promises()
    is_good = beaten == {True} and not (evaluation.overall.fitted or evaluation.calibrated_on)
    rates = plots.false_positives(ranked, scorer.false_alarm_rate)
    _write(
        report,
        result=evaluation,
        title=f"Evaluation of {evaluation.name}",
        subtitle=f"Model {evaluation.model[:12]}, revision {evaluation.revision}, on {data}.",
        tone="bad" if is_bad else "good" if is_good else "unclear",
        at_training=scorer.bundle.metadata.check.message,
        figures={
            "ROC and scores, by site": evaluation.plot(),
            "False positives against the promised rate": rates,
            "Embeddings, by site": plots.embeddings(labelled(ranked), scorer),
        },
        galleries={
            "Most anomalous": ranked,
            "Worst false positives": [o for o in mistakes if not o.row.label],
            "Worst misses": [o for o in reversed(mistakes) if o.row.label],
        },
        scorers={"": scorer},
    )


def report_comparison(report: Path, found: Comparison, a: Scorer, b: Scorer, data: str) -> None:
    """Write a comparison's page, with the patches on which each model is surest of its flag."""
    of_a, of_b, sites = found.a.outcomes, found.b.outcomes, found.sites.values()
    intervals = [interval for own in sites for _, interval in own.differences().values()]
    is_sound = all(m.differences() and (m.b.interval_slides or 0) >= MIN_SLIDES for m in sites)
    is_good = is_sound and all(low > 0 for low, _ in intervals) and not found.overall.b.fitted
    _write(
        report,
        result=found,
        title=f"{found.a.name} (A) and {found.b.name} (B)",
        subtitle=f"Compared on {data}.",
        tone="bad" if any(high < 0 for _, high in intervals) else "good" if is_good else "unclear",
        figures={"ROC and scores, by site": found.plot()},
        galleries={
            "Flagged by A only": _most_anomalous_first(flagged_only_by(of_a, of_b)),
            "Flagged by B only": _most_anomalous_first(flagged_only_by(of_b, of_a)),
        },
        scorers={"A": a, "B": b},
    )


def _write(report: Path, *, scorers: Mapping[str, Scorer], **page: Any) -> None:
    import jinja2

    page["figures"] = {name: data_url(plots.as_png(f)) for name, f in page["figures"].items() if f}
    page["galleries"] = {
        title: (len(outcomes), list(_cards(scorers, [o.row for o in outcomes[:GALLERY]])))
        for title, outcomes in page["galleries"].items()
    }
    page["ramp"] = any(own.bundle.metadata.has_heatmap for own in scorers.values()) and RAMP
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    html = jinja2.Template(source, autoescape=True).render(page)
    try:
        write_file(report, html.encode(errors="replace"))
    except OSError as error:
        raise PcirError(f"{report} cannot be written: {error.strerror}.") from error
    log.info("Wrote %s", report)


def _most_anomalous_first(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Sort by p-value first, since the raw scores of two sites are not on one scale."""
    return sorted(outcomes, key=lambda o: (o.result.p_value, -(o.result.score or 0)))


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
