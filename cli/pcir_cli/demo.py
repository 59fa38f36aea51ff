"""What `pcir demo` does: train, serve, and score a hospital that the model has never seen."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import pcir
from pcir.bundle import open_bundle
from pcir.data import Dataset, Row, balanced_order, grouped, open_data
from pcir.drift.messages import report_lines
from pcir.errors import ImageError, InputError, require
from pcir.evaluation.baseline import best_baseline
from pcir.evaluation.metrics import auroc
from pcir.imaging.colour import colour_statistics
from pcir.imaging.decode import read_image, resize
from pcir.imaging.heatmaps import HeatScale, draw_heat
from pcir.imaging.synthetic import HOSPITALS, write_synthetic
from pcir_cli.local_server import running_server
from pcir_cli.tables import echo

log = logging.getLogger(__name__)

TRAINING_PATCHES = 1000
KNOWN_ANOMALIES = 32
SENT = 300  # Of each label.
SHOWN = 6  # Of each label.
_CELL = 144

Answer = tuple[Row, pcir.Result]


def run_demo(data: str | None, out: Path) -> None:
    """Run the demo on `data`, or on synthetic tissue, and leave its model and picture in `out`."""
    require("lightning", extra="train", purpose="The demo")
    out.mkdir(parents=True, exist_ok=True)
    # The synthetic anomalies are sparser than normal tissue, which only known ones can teach.
    known = KNOWN_ANOMALIES if data is None else 0
    with tempfile.TemporaryDirectory(prefix="pcir-demo-") as scratch:
        if data is None:
            echo("[1/3] Generating three hospitals of synthetic patches. They are not real tissue.")
            manifest = Path(scratch, "synthetic.csv")
            write_synthetic(manifest, HOSPITALS, slides=20, normal=15, anomalous=5, subtle=True)
            data = str(manifest)
        else:
            echo(f"[1/3] Reading {data}.")
        training, unseen = _leave_one_out(list(open_data(_manifest_in(data))))
        echo("[2/3] Loading PyTorch and training. That takes a minute or two.")
        bundle = _train(training, known, out / "model")

        site = unseen[0].site
        normal = balanced_order(row for row in unseen if not row.label)[:SENT]
        anomalous = balanced_order(row for row in unseen if row.label)[:SENT]
        echo(f"[3/3] Starting the server, and sending it the unseen patches of {site}.")
        with running_server(bundle, "--workers", "1") as server, pcir.Client(server.url) as client:
            answers = _send(client, normal)
            reports = client.drift_reports()
            answers += _send(client, anomalous)
        if not answers:
            raise InputError(f"No patch of {site} can be scored.")
        _echo_figures(answers)
        for report in reports:
            echo(f"  Drift    {report.state}, on the normal patches")
            echo("\n".join(f"    {line}" for line in report_lines(report)))
        model = open_bundle(bundle)
        scale = HeatScale.of(model.calibration.of(site), model.metadata.false_alarm_rate)
        _picture(answers, scale).save(out / "heatmaps.png")
        Image.fromarray(read_image(answers[-1][0].image)).save(out / "patch.png")
    echo(
        f"\nThe server has stopped. Patches with heat maps are in {out / 'heatmaps.png'}. Next:"
        f"\n  pcir serve {bundle}"
        f"\n  curl --data-binary @{out / 'patch.png'} http://127.0.0.1:3000/v1/score"
    )


def _manifest_in(data: str) -> str:
    """A folder that has a train.csv is better described by it than by its layout."""
    manifest = Path(data, "train.csv")
    return str(manifest) if manifest.is_file() else data


def _leave_one_out(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """The last site is the unseen one. If there is only one, a third of its patients are."""
    sites = sorted({row.site for row in rows})
    if len(sites) > 1:
        return [r for r in rows if r.site != sites[-1]], [r for r in rows if r.site == sites[-1]]
    echo("DATA has one site, so the unseen patches are from that site too.")
    groups = grouped(balanced_order(rows), lambda row: row.group or id(row))
    unseen = [row for group in groups[::3] for row in group]
    return [row for n, group in enumerate(groups) if n % 3 for row in group], unseen


def _train(rows: list[Row], known: int, out: Path) -> Path:
    from pcir_training.options import resolve_options
    from pcir_training.pipeline import train_bundle

    sites = " and ".join(sorted({row.site for row in rows}))
    dataset = Dataset(f"Training on {sites}, with {known} known anomalies.", lambda: iter(rows))
    options = resolve_options({"max_patches": TRAINING_PATCHES, "known_anomalies": known})
    return train_bundle(dataset, out, options).path


def _send(client: pcir.Client, rows: list[Row]) -> list[Answer]:
    """Score the rows slide by slide, as a laboratory would send them."""
    answers: list[Answer] = []
    for slide in grouped(rows, lambda row: row.slide):
        readable = [(row, pixels) for row in slide if (pixels := _read(row)) is not None]
        images = [pixels for _, pixels in readable]
        results = client.score(images, slide[0].site, slide=slide[0].slide, heatmap=True)
        answers += zip([row for row, _ in readable], results, strict=True)
    return [(row, result) for row, result in answers if result.status == "ok"]


def _read(row: Row) -> np.ndarray | None:
    try:
        return read_image(row.image)
    except ImageError as error:
        log.warning("Skipped %s: %s", row.path, error)
        return None


def _echo_figures(answers: Sequence[Answer]) -> None:
    labels = np.array([bool(row.label) for row, _ in answers])
    flagged = np.array([result.is_anomaly for _, result in answers])
    echo(f"\n{answers[0][0].site}: {(~labels).sum()} normal, {labels.sum()} anomalous patches")
    if labels.all() or not labels.any():
        echo(f"  Flagged  {flagged.mean():.0%}. AUROC needs patches of both labels.")
        return
    scores = np.array([result.score for _, result in answers])
    pixels = np.stack([resize(read_image(row.image), 96) for row, _ in answers])
    baseline = best_baseline(colour_statistics(pixels), labels)
    echo(
        f"  AUROC    {auroc(scores, labels):.3f} ({baseline.name} gives {baseline.auroc:.3f})\n"
        f"  Flagged  {flagged[labels].mean():.0%} of anomalous and "
        f"{flagged[~labels].mean():.0%} of normal patches, before `pcir calibrate`"
    )


def _picture(answers: Sequence[Answer], scale: HeatScale) -> Image.Image:
    """Draw the first normal and the first anomalous patches sent, each above its heat map."""
    shown = [
        answer
        for label in (False, True)
        for answer in [each for each in answers if bool(each[0].label) is label][:SHOWN]
    ]
    picture = Image.new("RGB", (len(shown) * (_CELL + 4), 2 * _CELL + 46), "white")
    draw = ImageDraw.Draw(picture)
    for column, (row, result) in enumerate(shown):
        left, pixels = column * (_CELL + 4), resize(read_image(row.image), _CELL)
        heat = draw_heat(pixels, result.heatmap or [[0]], result.score, result.is_anomaly, scale)
        label = f"labelled {'anomalous' if row.label else 'normal'}"
        verdict = f"{'flagged' if result.is_anomaly else 'not flagged'}, p = {result.p_value:.3f}"
        draw.text((left + 2, 2), label, "black", font_size=13)
        picture.paste(Image.fromarray(pixels), (left, 20))
        picture.paste(heat, (left, _CELL + 24))
        draw.text((left + 2, 2 * _CELL + 28), verdict, "black", font_size=13)
    return picture
