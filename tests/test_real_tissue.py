"""The main job on real tissue, held to the figures that the README promises."""

import csv
import json
import random

import httpx
import numpy as np
import pytest

from pcir import load
from pcir.data import open_data
from pcir.imaging.decode import read_image
from pcir.imaging.stain import restain
from pcir_cli.local_server import running_server
from tests.commands import pcir

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def bundle(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("pcam") / "bundle"
    pcir("train", real_data / "pcam/train.csv", "--out", out, "--max-patches", 2000)
    return out


@pytest.fixture(scope="module")
def client(bundle):
    with (
        running_server(bundle) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client,
    ):
        yield client


def test_tumour_is_found_at_both_hospitals(bundle, real_data):
    figures = json.loads(pcir("evaluate", bundle, real_data / "pcam/valid.csv", "--json").stdout)
    assert figures["sites"]["radboud"]["auroc"] >= 0.79
    assert figures["sites"]["utrecht"]["auroc"] >= 0.88
    assert 0.025 <= figures["overall"]["false_alarm_rate"] <= 0.08
    assert load(bundle).describe()["check"]["verdict"] == "beats_baseline"


@pytest.mark.parametrize("site", ["radboud", "utrecht"])
def test_a_hospital_is_stable_until_its_stain_changes(client, real_data, tmp_path, site):
    rows = [r for r in open_data(real_data / "pcam/valid.csv") if r.site == site and not r.label]
    patches = np.stack([read_image(row.image) for row in random.Random(0).sample(rows, 256)])

    def report_after(pixels):
        np.save(tmp_path / "patches.npy", pixels)
        body = (tmp_path / "patches.npy").read_bytes()
        return client.post("/v1/score", params={"site": site}, content=body).json()["drift"]

    assert report_after(patches)["state"] == "stable"
    shifted = report_after(restain(patches, 0.6, 1.4))
    assert shifted["state"] == "drift"
    assert "acquisition" in shifted["causes"]


@pytest.mark.parametrize("folder", ["pcam/valid/utrecht/tumor", "idc/valid/10259"])
def test_python_the_command_and_rest_agree_at_any_size(bundle, client, real_data, tmp_path, folder):
    files = sorted((real_data / folder).iterdir())[:20]
    (tmp_path / "rows.csv").write_text("\n".join(["path", *map(str, files)]))
    pcir("score", bundle, tmp_path / "rows.csv", "--out", tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open(encoding="utf-8-sig") as table:
        from_command = [float(row["score"]) for row in csv.DictReader(table)]
    replies = [client.post("/v1/score", content=file.read_bytes()).json() for file in files]

    scorer = load(bundle)
    expected = pytest.approx(
        [result.score for result in scorer.score(files)],
        abs=float(scorer.bundle.calibration.pooled.scores.std()) / 1000,
    )
    assert from_command == expected
    assert [reply["results"][0]["score"] for reply in replies] == expected
