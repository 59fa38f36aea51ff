"""Review teaches the model: score, review, export, retrain, compare, switch and roll back."""

import pytest

import pcir
import pcir_training
from tests.serving.calls import ended, in_thread, submit
from tests.serving.lab import SITE, scan
from tests.toy import SIDE

pytestmark = pytest.mark.system


def a_week(http, folder, seeds):
    """Scores the scanner's new slides, of which every third has a lesion."""
    for seed in seeds:
        scan(folder / f"S{seed}.tif", seed, has_lesion=seed % 3 == 0)
    return ended(http, submit(http, path=folder, site=SITE, only_new=True, min_age=0))


def review(client, rows):
    for row in rows:
        has_lesion = int(row["path"].rpartition("S")[2].removesuffix(".tif")) % 3 == 0
        client.review(row["id"], "anomalous" if has_lesion else "normal")


def test_reviews_train_a_model_that_is_compared_served_and_rolled_back(toy_bundle, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    settings = {"state": str(tmp_path / "state"), "job_roots": (scans,)}
    export, new = tmp_path / "reviews.csv", tmp_path / "retrained"
    with in_thread(toy_bundle, **settings) as (server, http), pcir.Client(server.url) as client:
        old = a_week(http, scans, range(15))["revision"]
        rows = list(client.worklist(state="unreviewed"))
        review(client, rows[:9])
        with pytest.raises(pcir.InputError, match=r"select|chose"):
            pcir.calibrate(toy_bundle, client.feedback_manifest().save(export), tmp_path / "biased")

        review(client, rows[9:])
        tile = {"path": f"{rows[0]['file']}#xywh=144,96,48,48", "image_id": rows[0]["id"]}
        client.send_feedback([tile | {"site": SITE, "label": True, "is_anomaly": True}])
        client.feedback_manifest().save(export)
        pcir.calibrate(toy_bundle, export, tmp_path / "calibrated")
        pcir_training.train(export, new, tile_size=SIDE, max_patches=120)

        a_week(http, scans, range(15, 21))
        review(client, list(client.worklist(state="unreviewed")))
        compared = pcir.compare(toy_bundle, new, client.feedback_manifest().save(export))
        assert compared.b.overall.slides.auroc > 0.9

    with (
        in_thread(toy_bundle, shadow=str(new), **settings) as (server, http),
        pcir.Client(server.url) as client,
    ):
        assert client.shadow()["shadow"]["revision"] == compared.b.revision
        assert client.shadow()["lost_sites"] == ["synthetic-b"]  # It sent no slides.
        revision = client.switch_to_shadow(force=True)["revision"]
        assert a_week(http, scans, range(21, 24))["revision"] == revision != old
        first, *_ = waiting = list(client.worklist(state="unreviewed"))
        assert (first["path"].endswith("S21.tif"), len(waiting)) == (True, 3)
        assert client.rollback()["revision"] == old
        assert [row["revision"] for row in client.worklist()] == [revision] * 3 + [old] * 21
