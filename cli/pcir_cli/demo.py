"""What `pcir demo` does: the main job from end to end, through the real server."""

import io
import logging
import tempfile
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import typer
from PIL import Image, ImageDraw

from pcir import InputError
from pcir.data import Dataset, Row, open_data
from pcir.data.sampling import balanced_order, grouped
from pcir.errors import require
from pcir.evaluation.metrics import auroc
from pcir.imaging.decode import read_image, resize
from pcir.imaging.heatmaps import overlay
from pcir.imaging.patches import Patch, read_patch
from pcir.imaging.synthetic import HOSPITALS, write_synthetic
from pcir.imaging.tissue import dark_share
from pcir_cli.local_server import running_server

log = logging.getLogger(__name__)

TRAINING_PATCHES = 1000
SENT = 300  # Of each label.
CHUNK = 16
SHOWN = 6  # Of each label.
_CELL = 144

Answer = tuple[Row, dict[str, Any]]


def run_demo(data: str | None, out: Path) -> None:
    require("lightning", extra="train", purpose="The demo")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="pcir-demo-") as scratch:
        if data is None:
            typer.echo("Generating three hospitals of synthetic patches. They are not real tissue.")
            manifest = Path(scratch, "synthetic.csv")
            data = str(write_synthetic(manifest, HOSPITALS, slides=20, normal=15, anomalous=5))
        training, unseen = _leave_one_out(list(open_data(_manifest_in(data))))
        bundle = _train(training, out / "model")

        normal = balanced_order(row for row in unseen if not row.label)[:SENT]
        anomalous = balanced_order(row for row in unseen if row.label)[:SENT]
        with (
            running_server(bundle, "--workers", "1") as server,
            httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client,
        ):
            typer.echo(
                f"Serving at {server.url}, and sending it {unseen[0].site}'s unseen patches."
            )
            answers = _send(client, normal)
            reports = client.get("/v1/drift").raise_for_status().json()["sites"]
            answers += _send(client, anomalous)
        if not answers:
            raise InputError(f"No patch of {unseen[0].site} can be read.")
        _echo_figures(answers)
        _echo_drift(reports[0] if reports else None)
        _picture(answers).save(out / "heatmaps.png")
        Image.fromarray(read_image(answers[-1][0].image)).save(out / "patch.png")
    typer.echo(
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
    typer.echo("DATA has one site, so the unseen patches are from that site too.")
    groups = grouped(balanced_order(rows), lambda row: row.group or id(row))
    unseen = [row for group in groups[::3] for row in group]
    return [row for n, group in enumerate(groups) if n % 3 for row in group], unseen


def _train(rows: list[Row], out: Path) -> Path:
    from pcir_training.options import resolve_options
    from pcir_training.pipeline import train_bundle

    sites = " and ".join(sorted({row.site for row in rows}))
    dataset = Dataset(f"Training on {sites}.", lambda: iter(rows))
    return train_bundle(dataset, out, resolve_options({"max_patches": TRAINING_PATCHES})).path


def _send(client: httpx.Client, rows: list[Row]) -> list[Answer]:
    """Slide by slide."""
    answers: list[Answer] = []
    slides = grouped(rows, lambda row: row.slide)
    for slide in (rows[n : n + CHUNK] for rows in slides for n in range(0, len(rows), CHUNK)):
        readable = [(row, file) for row in slide if (file := _as_png(row))]
        if not readable:
            continue
        query = {"site": slide[0].site, "slide": slide[0].slide or "", "heatmap": "true"}
        files = [("images", ("patch.png", file)) for _, file in readable]
        reply = client.post("/v1/score", params=query, files=files).raise_for_status().json()
        answers += zip([row for row, _ in readable], reply["results"], strict=True)
    return answers


def _as_png(row: Row) -> bytes | None:
    file = io.BytesIO()
    try:
        Image.fromarray(read_image(row.image)).save(file, "PNG", compress_level=1)
    except InputError as error:
        log.warning("Skipped %s: %s", row.path, error)
    return file.getvalue() or None


def _echo_figures(answers: list[Answer]) -> None:
    labels = np.array([bool(row.label) for row, _ in answers])
    flagged = np.array([result["is_anomaly"] for _, result in answers])
    typer.echo(
        f"\n{answers[0][0].site}: {(~labels).sum()} normal, {labels.sum()} anomalous patches"
    )
    if labels.all() or not labels.any():
        typer.echo(f"  Flagged       {flagged.mean():.0%}. AUROC needs patches of both labels.")
        return
    scores = np.array([result["score"] for _, result in answers])
    patches = [read_patch(row.image, 96) for row, _ in answers]
    dark = np.array([dark_share(patch.pixels) for patch in patches if isinstance(patch, Patch)])
    typer.echo(
        f"  AUROC         {auroc(scores, labels):.3f} "
        f"(counting dark pixels gives {auroc(dark, labels):.3f})\n"
        f"  Flagged       {flagged[labels].mean():.0%} of anomalous and "
        f"{flagged[~labels].mean():.0%} of normal patches, before `pcir calibrate`"
    )


def _echo_drift(report: dict[str, Any] | None) -> None:
    if report is None:
        return
    typer.echo(f"  Drift         {report['state']}, on the normal patches")
    for name, signal in report["signals"].items():
        moved = f"; moved: {', '.join(signal['moved'])}" if signal["moved"] else ""
        typer.echo(
            f"    {name:14}{signal['value']:.3f} (alarm at {signal['threshold']:.3f}){moved}"
        )


def _picture(answers: list[Answer]) -> Image.Image:
    """The first normal and the first anomalous patches sent, each above its heat map."""
    maps = np.array([result["heatmap"] for _, result in answers])
    low, high = np.quantile(maps, [0.7, 0.995]).tolist()
    shown = [
        a for label in (0, 1) for a in [a for a in answers if bool(a[0].label) == label][:SHOWN]
    ]
    picture = Image.new("RGB", (len(shown) * (_CELL + 4), 2 * _CELL + 44), "white")
    draw = ImageDraw.Draw(picture)
    draw.text((2, 2), f"{answers[0][0].site}, which the model has not seen", "black", font_size=14)
    for column, (row, result) in enumerate(shown):
        left, pixels = column * (_CELL + 4), resize(read_image(row.image), _CELL)
        picture.paste(Image.fromarray(pixels), (left, 22))
        picture.paste(overlay(pixels, result["heatmap"], low, high), (left, _CELL + 24))
        caption = f"{'anomalous' if row.label else 'normal'}, p = {result['p_value']:.3f}"
        draw.text((left + 2, 2 * _CELL + 27), caption, "black", font_size=13)
    return picture
