import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import pcir
from pcir.bundle import FITTED, open_bundle, write_bundle
from pcir.data import open_data
from pcir.sites.fit import hash_rows
from tests.toy import SIDE, write_toy_bundle


@pytest.fixture
def model(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle, tmp_path / "model")


@pytest.fixture
def normals(synthetic_manifest):
    rows = [row for row in open_data(synthetic_manifest) if not row.label][:90]
    return pd.DataFrame({"path": [row.image for row in rows], "slide": [row.slide for row in rows]})


def test_one_call_calibrates_every_site_and_names_those_it_cannot(model, normals, tmp_path, caplog):
    sites = normals.assign(site=["x"] * 40 + ["y"] * 40 + ["few"] * 5 + [""] * 5)
    before = pcir.inspect(model)
    done = pcir.calibrate(model, sites, tmp_path / "out")
    assert done.to_pandas().patches.to_dict() == {"x": 40, "y": 40}
    assert list(done.failed) == ["few"]
    assert "few was NOT calibrated. The data of few leaves 5 normal" in caplog.text
    after = pcir.inspect(done)
    assert set(after.to_pandas().index) == {"synthetic-a", "synthetic-b", "x", "y"}
    assert (after.name, after.model, after.parent) == (before.name, before.model, before.revision)
    assert before.revision != after.revision == done.revision
    assert after.created >= before.created
    assert after.revision in after.card
    assert pcir.inspect(pcir.calibrate(done, sites, done, name="autumn")).name == "autumn"


def test_data_that_names_no_site_needs_one(model, normals):
    with pytest.raises(pcir.InputError, match="Give --site NAME"):
        pcir.calibrate(model, normals, model)


@pytest.mark.parametrize("named", ["delft", "synthetic-b"])
def test_a_site_is_not_recalibrated_on_another_sites_tissue(model, normals, named):
    site = "synthetic-a"
    data, revision = normals.assign(site=named), pcir.inspect(model).revision
    with pytest.raises(pcir.InputError, match=rf'from site "{named}", so "{site}".*--force'):
        pcir.calibrate(model, data, model, site=site)
    assert pcir.inspect(model).revision == revision
    assert list(pcir.calibrate(model, data, model, site=site, force=True).sites) == [site]


def test_a_new_site_may_take_another_name_than_its_datas(model, normals):
    done = pcir.calibrate(model, normals.assign(site="lumc"), model, site="leiden")
    assert list(done.sites) == ["leiden"]


def test_repeats_count_once_under_any_name(model, normals, tmp_path):
    copies = [str(shutil.copy(normals.path[0], tmp_path / f"{n}.png")) for n in range(100)]
    with pytest.raises(pcir.InputError, match=r"leaves 1 normal.*repeats \(99\)"):
        pcir.calibrate(model, pd.DataFrame({"path": copies}), model, site="x")
    mixed = pd.DataFrame({"path": [*copies, *normals.path[:30]]})
    site = pcir.calibrate(model, mixed, model, site="x").sites["x"]
    assert (site.patches, site.left_out) == (30, {"repeats": 100})
    assert pcir.calibrate(model, mixed, model, site="x", max_patches=25).sites["x"].patches == 25


def test_slides_that_the_model_was_fitted_on_are_left_out(model, normals):
    bundle = open_bundle(model)
    contents = bundle.contents() | {FITTED: hash_rows(open_data(normals[:60]), SIDE)}
    write_bundle(model, bundle.metadata, bundle.calibration, contents)
    site = pcir.calibrate(model, normals, model, site="x").sites["x"]
    assert (site.patches, site.left_out) == (
        26,
        {"fitted in training": 64},
    )  # With all of the eighth slide.
    loose = pcir.calibrate(model, normals[["path"]], model, site="x").sites["x"]
    assert (loose.patches, loose.left_out) == (30, {"fitted in training": 60})


def test_calibrations_at_once_keep_every_site(model, normals, tmp_path):
    normals.to_csv(manifest := tmp_path / "normals.csv", index=False)
    command = [sys.executable, "-m", "pcir_cli", "calibrate", model, manifest, "--out", model]
    runs = [subprocess.Popen([*command, "--site", site]) for site in "ab"]
    added = []
    with ThreadPoolExecutor(2) as threads:  # They go on for as long as the commands do.
        while any(run.poll() is None for run in runs) and len(added) < 12:
            added += (pair := [f"t{len(added)}", f"t{len(added) + 1}"])
            list(threads.map(lambda s: pcir.calibrate(model, normals[:20], model, site=s), pair))
    assert [run.wait() for run in runs] == [0, 0]
    assert open_bundle(model).calibration.sites.keys() >= {"a", "b", *added}
    assert {path.name for path in tmp_path.iterdir()} == {"model", "normals.csv"}


def test_a_bundle_with_other_sites_is_not_replaced(model, toy_bundle, normals):
    revision = pcir.calibrate(model, normals, model, site="leiden").revision
    with pytest.raises(pcir.InputError, match=r"is calibrated for leiden, and.*--force"):
        pcir.calibrate(toy_bundle, normals, model, site="delft")
    assert pcir.inspect(model).revision == revision
    pcir.calibrate(toy_bundle, normals, model, site="delft", force=True)
    assert "leiden" not in pcir.inspect(model).details["sites"]


def test_only_labels_that_were_drawn_at_random_set_a_threshold(model, normals):
    data = normals.assign(
        label=[0] * 70 + [None] * 20, sampling=["selected"] * 30 + ["random"] * 60
    )
    site = pcir.calibrate(model, data, model, site="x").sites["x"]
    assert (site.patches, site.left_out) == (40, {"chosen by score": 30, "unlabelled": 20})
    with pytest.raises(pcir.InputError, match=r"chosen by score \(30\).*--force"):
        pcir.calibrate(model, data[:30], model, site="x")
    assert pcir.calibrate(model, data[:30], model, site="x", force=True).sites["x"].patches == 30


def test_a_column_that_could_be_the_label_must_be_declared(model, normals):
    data = normals.assign(has_mets=[1] * 30 + [0] * 60)
    with pytest.raises(pcir.InputError, match=r"has_mets.*--columns.*--all-normal"):
        pcir.calibrate(model, data, model, site="x")
    done = pcir.calibrate(model, data, model, site="x", columns="label=has_mets")
    assert done.sites["x"].patches == 60


def test_the_models_scale_is_recorded_and_not_changed_by_mistake(
    synthetic_manifest, normals, tmp_path
):
    model = write_toy_bundle(tmp_path / "model", synthetic_manifest, mpp=None)
    pcir.calibrate(model, normals, model, site="x", model_mpp=0.5)
    assert pcir.inspect(model).details["mpp"] == 0.5
    with pytest.raises(pcir.InputError, match=r"records 0\.5 µm.*--force"):
        pcir.calibrate(model, normals, model, site="y", model_mpp=2)


def test_an_unknown_site_is_as_cautious_as_each_training_site_at_every_rate(
    model, synthetic_manifest
):
    highest = pd.DataFrame({"path": [r.image for r in open_data(synthetic_manifest) if r.label]})
    pcir.calibrate(model, highest[:25], model, site="synthetic-a")
    calibration = open_bundle(model).calibration
    for rate in (0.04, 0.05, 0.1, 0.33):
        own = max(site.threshold(rate) for site in calibration.sites.values())
        assert calibration.of("elsewhere").threshold(rate) >= own
