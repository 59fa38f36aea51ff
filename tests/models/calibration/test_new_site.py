import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import pcir
from pcir.bundle import FITTED, open_bundle, write_bundle
from pcir.bundle.fingerprints import hash_rows
from pcir.data import open_data
from tests.toy import SIDE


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
    assert "few was NOT calibrated" in str(done)
    assert "too few normal patches: few." in caplog.text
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


def test_repeats_count_once_under_any_name(model, normals, tmp_path):
    copies = [str(shutil.copy(normals.path[0], tmp_path / f"{n}.png")) for n in range(100)]
    with pytest.raises(pcir.InputError, match=r"leaves 1 normal.*repeats \(99\)"):
        pcir.calibrate(model, pd.DataFrame({"path": copies}), model, site="x")
    mixed = pd.DataFrame({"path": [*copies, *normals.path[:30]]})
    site = pcir.calibrate(model, mixed, model, site="x").sites["x"]
    assert (site.patches, site.left_out) == (30, {"repeats": 100})
    assert pcir.calibrate(model, mixed, model, site="x", max_patches=25).sites["x"].patches == 25


def test_patches_that_the_model_was_fitted_on_are_left_out(model, normals):
    bundle = open_bundle(model)
    contents = bundle.contents() | {FITTED: hash_rows(open_data(normals[:60]), SIDE)}
    write_bundle(model, bundle.metadata, bundle.calibration, contents)
    site = pcir.calibrate(model, normals, model, site="x").sites["x"]
    assert (site.patches, site.left_out) == (30, {"fitted in training": 60})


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


@pytest.mark.parametrize("saved", [False, True])
def test_normal_rows_that_reviewers_selected_get_a_warning(model, normals, tmp_path, caplog, saved):
    def warnings(site):
        data = normals[:60].assign(
            site=["x"] * 30 + ["y"] * 30,
            label=[1] * 3 + [0] * 57,
            sampling=["selected"] * 10 + ["random"] * 50,
        )
        data.to_csv(manifest := tmp_path / "reviewed.csv", index=False)
        caplog.clear()
        pcir.calibrate(model, manifest if saved else data, model, site=site)
        return caplog.text

    assert '7 normal rows have the sampling "selected"' in warnings("x")
    assert "selected" not in warnings("y")
