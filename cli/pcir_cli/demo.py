"""What `pcir demo` does: train, calibrate a hospital that the model has never seen, and serve."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import pcir
from pcir.data import (
    UNDECLARED,
    Dataset,
    Row,
    balanced_order,
    grouped,
    open_data,
    select_for_fitting,
)
from pcir.errors import InputError, require
from pcir.evaluation.metrics import auroc
from pcir.imaging.decode import read_image, resize
from pcir.imaging.heatmaps import HeatScale, draw_heat
from pcir.imaging.synthetic import HOSPITALS, write_synthetic
from pcir.sites.fit import read_tissue
from pcir_cli.local_server import running_server
from pcir_cli.tables import echo

TRAINING_PATCHES = 600
SENT = 400  # Of each label, and as many to calibrate on.
SHOWN = 6  # Of each label.
_CELL = 144

Answer = tuple[Row, pcir.Result]


def run_demo(data: str | None, out: Path) -> None:
    """Run the demo on `data`, or on synthetic tissue, and leave its model and picture in `out`."""
    require("lightning", extra="train", purpose="The demo")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="pcir-demo-") as scratch:
        echo(f"[1/4] Reading {data or 'three hospitals of synthetic patches, which are not real'}.")
        if data is None:
            manifest = Path(scratch, "train.csv")
            write_synthetic(manifest, HOSPITALS, slides=80, normal=10, anomalous=2, subtle=True)
        # A folder that has a train.csv is better described by it than by its layout.
        manifest = Path(data or scratch, "train.csv")
        dataset = open_data(manifest if manifest.is_file() else data or scratch)
        training, unseen = _leave_one_out(list(select_for_fitting(dataset, UNDECLARED)))
        (held_out, tested), site = _split_patients(unseen, 2), unseen[0].site

        echo("[2/4] Loading PyTorch and training. That takes a minute or two.")
        bundle = _train(training, out / "model")
        echo(f"[3/4] Calibrating on the normal patches of half the unseen patients of {site}.")
        scorer = _calibrate(bundle, _sample(held_out, False), Path(scratch, "normal"))
        echo("[4/4] Starting the server, and sending it the other half.")
        with running_server(bundle, "--workers", "1") as server, pcir.Client(server.url) as client:
            answers = _send(client, _sample(tested, False))
            drift = client.drift(site).state
            answers += _send(client, _sample(tested, True))
        _echo_figures(answers)
        echo(f"  Drift    {drift}, on the normal patches")
        scale = HeatScale.of(scorer.bundle.calibration.of(site), scorer.false_alarm_rate)
        _picture(answers, scale).save(out / "heatmaps.png")
        Image.fromarray(read_image(answers[-1][0].image)).save(out / "patch.png")
    echo(
        f"\nThe server has stopped. Patches with heat maps are in {out / 'heatmaps.png'}. Next:"
        f"\n  pcir serve {bundle}"
        f"\n  curl --data-binary @{out / 'patch.png'} 'http://127.0.0.1:3000/v1/score?site={site}'"
    )


def _leave_one_out(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """The last site is the unseen one. If there is only one, a third of its patients are."""
    *others, last = sorted({row.site for row in rows})
    if others:
        return [r for r in rows if r.site != last], [r for r in rows if r.site == last]
    echo("DATA has one site, so the unseen patients are from that site too.")
    return _split_patients(rows, 3)[::-1]


def _split_patients(rows: list[Row], n: int) -> tuple[list[Row], list[Row]]:
    """Return the rows of every nth patient, and the rest."""
    groups = grouped(balanced_order(rows), lambda row: row.group or id(row))
    rest = [row for number, group in enumerate(groups) if number % n for row in group]
    return [row for group in groups[::n] for row in group], rest


def _sample(rows: list[Row], label: bool) -> list[Row]:
    """Choose readable patches of tissue with this label."""
    chosen = balanced_order(row for row in rows if row.label is label)[:SENT]
    return [row for row, _ in read_tissue(chosen, _CELL)]


def _train(rows: list[Row], out: Path) -> Path:
    from pcir_training.options import resolve_options
    from pcir_training.pipeline import train_bundle

    sites = " and ".join(sorted({row.site for row in rows}))
    dataset = Dataset(f"Training on {sites}.", rows.__iter__)
    # The model of an earlier demo may be there, with its calibrated site.
    options = resolve_options({"max_patches": TRAINING_PATCHES, "force": True})
    return train_bundle(dataset, out, options).path


def _calibrate(bundle: Path, normals: list[Row], folder: Path) -> pcir.Scorer:
    if not normals:
        raise InputError("The unseen site has no normal patches to calibrate on.")
    for slide, rows in enumerate(grouped(normals, lambda row: row.slide)):
        (folder / str(slide)).mkdir(parents=True)
        for number, row in enumerate(rows):
            Image.fromarray(read_image(row.image)).save(folder / f"{slide}/{number}.png")
    layout = "slide" if normals[0].slide else "_"
    echo(str(pcir.calibrate(bundle, folder, bundle, site=normals[0].site, layout=layout)))
    return pcir.load(bundle)


def _send(client: pcir.Client, rows: list[Row]) -> list[Answer]:
    """Score the rows slide by slide, as a laboratory would send them."""
    answers: list[Answer] = []
    for slide in grouped(rows, lambda row: row.slide):
        images = [read_image(row.image) for row in slide]
        results = client.score(images, slide[0].site, slide=slide[0].slide, heatmap=True)
        answers += zip(slide, results, strict=True)
    return [(row, result) for row, result in answers if result.status == "ok"]


def _echo_figures(answers: Sequence[Answer]) -> None:
    labels = np.array([row.label for row, _ in answers])
    flagged = np.array([result.is_anomaly for _, result in answers])
    echo(f"\n{answers[0][0].site}: {(~labels).sum()} normal, {labels.sum()} anomalous patches")
    echo(f"  Flagged  {flagged[~labels].mean():.1%} of normal patches, where 5% is promised")
    if labels.any():
        echo(f"  Found    {flagged[labels].mean():.1%} of anomalous patches")
        echo(f"  AUROC    {auroc(np.array([result.score for _, result in answers]), labels):.3f}")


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
