"""Data frames, the images that `score` takes, and tables of results."""

import json

import numpy as np
import pandas as pd
import pytest

from pcir.data import open_data, rows_of
from pcir.errors import InputError
from pcir.imaging.decode import read_image

STACK = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), dtype=np.uint8)
RESULTS = "path,site,status,p_value,is_anomaly,label\n'=a.png,default,ok,0.5,true,0\n"


def test_a_data_frame_reads_as_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "File,hospital,label,slide,case_id\na.png,Leeds,0,7,\nb.png,,,,12\nc.png,York,1,8,3\n"
    (tmp_path / "m.csv").write_text(text)
    frame = pd.read_csv("m.csv").set_index(pd.Index([9, 5, 1]))
    for same in (frame, frame.convert_dtypes(), frame.astype("category")):
        assert list(open_data(same)) == list(open_data("m.csv"))
    assert [row.path for row in rows_of(frame)] == ["a.png", "b.png", "c.png"]
    assert not list(rows_of(frame[:0]))


def test_a_data_frame_may_hold_the_images():
    rows = list(rows_of(pd.DataFrame({"image": list(STACK), "site": ["A", "B"]})))
    assert [(row.path, row.site) for row in rows] == [("0", "a"), ("1", "b")]
    assert np.array_equal([read_image(row.image) for row in rows], STACK)


def test_a_mistake_in_a_data_frame_names_its_row():
    with pytest.raises(InputError, match="row 1: the path is empty"):
        open_data(pd.DataFrame({"path": ["a.png", None]}))
    with pytest.raises(InputError, match='no column "path"'):
        rows_of(pd.DataFrame({"score": [1]}))


def test_tensors_with_channels_first_or_last():
    torch = pytest.importorskip("torch")
    last = torch.from_numpy(STACK)
    for images in (last, last.permute(0, 3, 1, 2), list(last), STACK.transpose(0, 3, 1, 2)):
        assert np.array_equal([read_image(row.image) for row in rows_of(images)], STACK)


@pytest.mark.parametrize("one", [STACK[0], STACK[0].transpose(2, 0, 1), STACK[0, ..., 0], "a.png"])
def test_one_image_is_not_a_sequence(one):
    with pytest.raises(InputError, match=r"score\(\[image\]\)"):
        rows_of(one)


@pytest.mark.parametrize("sites", [["A", "b"], np.array(["A", "b"]), pd.Series(["A", "b"], [5, 3])])
def test_a_site_for_each_image(sites):
    rows = rows_of(STACK, sites, "s")
    assert [(row.site, row.slide) for row in rows] == [("a", "s"), ("b", "s")]
    with pytest.raises(InputError, match="site has 2 values for 1 images"):
        rows_of(STACK[:1], sites)


@pytest.mark.parametrize("name", ["scores.csv", "labelled.csv"])
def test_a_table_of_results_finds_its_patches(tmp_path, name):
    for folder in ("tiles", "out"):
        (tmp_path / folder).mkdir()
    (tmp_path / "tiles/=a.png").touch()
    (tmp_path / "out" / name).write_text(RESULTS)
    with pytest.raises(InputError, match=r"table of results.*provenance\.json"):
        open_data(tmp_path / "out" / name)
    record = json.dumps({"root": str(tmp_path / "tiles")})
    (tmp_path / "out/scores.csv.provenance.json").write_text(record)
    (row,) = open_data(tmp_path / "out" / name)
    assert (row.image, row.label) == (f"{tmp_path}/tiles/=a.png", False)


def test_a_renamed_table_of_results_beside_two_runs_is_refused(tmp_path):
    for name in ("tiles", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "=a.png").touch()
        record = json.dumps({"root": str(tmp_path / name)})
        (tmp_path / f"{name}.csv.provenance.json").write_text(record)
    for name in ("tiles.csv", "labelled.csv"):
        (tmp_path / name).write_text(RESULTS)
    assert f"its patches are in {tmp_path}/tiles" in open_data(tmp_path / "tiles.csv").description
    with pytest.raises(InputError, match=r"could be in .*other or .*tiles"):
        open_data(tmp_path / "labelled.csv")


def test_a_table_of_results_with_no_record_is_read_from_the_scored_folder(tmp_path, monkeypatch):
    for folder in ("a/b/tiles", "c/d"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "a/b/tiles/=a.png").touch()
    (tmp_path / "c/d/labelled.csv").write_text(RESULTS.replace("p_value", "P Value"))
    monkeypatch.chdir(tmp_path / "a/b/tiles")
    (row,) = open_data(tmp_path / "c/d/labelled.csv")
    assert row.image == f"{tmp_path}/a/b/tiles/=a.png"


@pytest.mark.parametrize("moved_to", ["out/labelled", "", "review"])
def test_a_table_of_results_finds_a_record_nearby(tmp_path, moved_to):
    for folder in ("tiles", "out", moved_to):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / "tiles/=a.png").touch()
    record = json.dumps({"root": str(tmp_path / "tiles")})
    (tmp_path / "out/scores.csv.provenance.json").write_text(record)
    (table := tmp_path / moved_to / "labelled.csv").write_text(RESULTS)
    assert [row.image for row in open_data(table)] == [f"{tmp_path}/tiles/=a.png"]


def test_a_table_with_its_own_record_takes_no_other_runs_patches(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/=a.png").touch()
    for name in ("gone", "other"):
        record = json.dumps({"root": str(tmp_path / name)})
        (tmp_path / f"{name}.csv.provenance.json").write_text(record)
    (tmp_path / "gone.csv").write_text(RESULTS)
    with pytest.raises(InputError, match="are not beside it"):
        open_data(tmp_path / "gone.csv")
