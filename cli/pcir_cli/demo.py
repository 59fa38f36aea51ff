"""What `pcir demo` does: train, calibrate a hospital that the model has never seen, and serve."""

import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image

import pcir
from pcir.data import UNDECLARED, Dataset, Row, balanced_order, grouped, open_data
from pcir.data.dataset import select_for_fitting
from pcir.display import number
from pcir.imaging.decode import read_image
from pcir.imaging.synthetic import HOSPITALS, write_synthetic
from pcir.sites.fit import read_tissue
from pcir_cli.local_server import running_server
from pcir_cli.tables import echo

TRAINING_PATCHES = 600
SAMPLED = 500  # To calibrate on, and as many to test on.


def run_demo(data: str | None, out: Path) -> None:
    """Run the demo on `data`, or on synthetic tissue, and leave its model and report in `out`."""
    bundle, report, patch = out / "model", out / "report.html", out / "patch.png"
    with tempfile.TemporaryDirectory(prefix="pcir-demo-") as scratch:
        echo(f"[1/4] Reading {data or 'three hospitals of synthetic patches, which are not real'}.")
        # A folder that has a train.csv is better described by it than by its layout.
        manifest = Path(data or scratch, "train.csv")
        if data is None:
            write_synthetic(manifest, HOSPITALS, slides=80, normal=10, anomalous=2, subtle=True)
        dataset = open_data(manifest if manifest.is_file() else data or scratch)
        rows = list(select_for_fitting(dataset, UNDECLARED))
        site = max(row.site for row in rows)
        training, unseen = [r for r in rows if r.site != site], [r for r in rows if r.site == site]
        if not training:
            echo("DATA has one site, so the unseen patients are from that site too.")
            unseen, training = _split_patients(rows, 3)

        echo("[2/4] Loading PyTorch and training. That takes a minute or two.")
        from pcir_training.options import resolve_options
        from pcir_training.pipeline import train_bundle

        # The model of an earlier demo may be there, with its calibrated site.
        options = resolve_options({"max_patches": TRAINING_PATCHES, "force": True})
        train_bundle(Dataset(f"{site} is held out.", training.__iter__), bundle, options)

        echo(f"[3/4] Calibrating on the normal patches of half the unseen patients of {site}.")
        held_out, tested = (_saved(half, scratch) for half in _split_patients(unseen, 2))
        echo(str(pcir.calibrate(bundle, held_out, bundle, site=site)))

        echo("[4/4] Starting the server, and sending it the other half.")
        with running_server(bundle, "--workers", "1") as server, pcir.Client(server.url) as client:
            normal = [r for r in client.score(tested[tested.label.eq(False)]) if r.status == "ok"]
            drift = client.drift(site).state
        found = pcir.evaluate(bundle, tested, report=report).overall
        patch.write_bytes(Path(tested.path.iloc[-1]).read_bytes())
    flagged = sum(bool(result.is_anomaly) for result in normal) / max(len(normal), 1)
    echo(
        f"\n{site}: {len(normal)} normal, {found.anomalous} anomalous patches"
        f"\n  Flagged  {flagged:.1%} of normal patches, where 5% is promised"
        f"\n  Found    {number(found.sensitivity, '.1%')} of anomalous patches"
        f"\n  AUROC    {number(found.auroc)}"
        f"\n  Drift    {drift}, on the normal patches"
        f"\n\nThe server has stopped. Plots and patches with heat maps are in {report}. Next:"
        f"\n  pcir serve {bundle}"
        f"\n  curl --data-binary @{patch} 'http://127.0.0.1:3000/v1/score?site={site}'"
    )


def _split_patients(rows: list[Row], n: int) -> tuple[list[Row], list[Row]]:
    """Return the rows of every nth patient, and the rest."""
    groups = grouped(balanced_order(rows), lambda row: row.group or id(row))
    rest = [row for index, group in enumerate(groups) if index % n for row in group]
    return [row for group in groups[::n] for row in group], rest


def _saved(rows: list[Row], folder: str) -> pd.DataFrame:
    """Save a sample of the rows' tissue as files, whatever DATA's form, listed slide by slide."""
    records = []
    for row, _, _ in read_tissue(balanced_order(rows)[:SAMPLED], side=96):
        Image.fromarray(read_image(row.image)).save(path := f"{folder}/{id(row)}.png")
        records.append((path, row.site, row.patient, row.slide, row.label))
    table = pd.DataFrame(records, columns=["path", "site", "patient", "slide", "label"])
    return table.sort_values("slide", kind="stable")
