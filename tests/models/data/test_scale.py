import json
import shutil

import numpy as np
import pytest
from PIL import Image

import pcir
from pcir.data import Declared, Row, check_scale, open_data, read_row, recorded_mpp, rows_of
from pcir.errors import ImageError, InputError


def blank(width, height=None):
    return np.zeros((height or width, width, 3), np.uint8)


@pytest.fixture
def tiles(tmp_path):
    """A folder as the first release's `pcir tile` wrote it: the manifest has no scale."""
    (tmp_path / "s-1").mkdir()
    Image.fromarray(blank(96)).save(tmp_path / "s-1/0_0.png")
    record = {"format_version": 1, "mpp": 0.5, "tile_size": 96}
    (tmp_path / "s-1/slide.json").write_text(json.dumps(record))
    (tmp_path / "manifest.csv").write_text("path,site,slide\ns-1/0_0.png,a,s-1\n")
    return tmp_path


def test_the_recorded_scale_follows_the_tiles(tiles):
    (tiles / "elsewhere").mkdir()
    (tiles / "elsewhere/m.csv").write_text("path\n../s-1/0_0.png\n")
    for rows in (
        *(open_data(tiles / data) for data in ("", "s-1", "s-1/0_0.png", "elsewhere/m.csv")),
        open_data(tiles, Declared(layout="slide")),
        rows_of([tiles / "s-1/0_0.png"]),
    ):
        assert [row.mpp for row in rows] == [0.5]


def test_a_column_gives_the_scale(tiles):
    (tiles / "m.csv").write_text("path;MPP\ns-1/0_0.png;0,25\nb.png;1 µm\nc.png;\n")
    assert [row.mpp for row in open_data(tiles / "m.csv")] == [0.25, 1, None]
    (tiles / "m.csv").write_text("path,mpp\na.png,40x\n")
    with pytest.raises(InputError, match='line 2: mpp "40x"'):
        open_data(tiles / "m.csv")


def test_training_takes_the_recorded_scale(tiles):
    dataset = open_data(tiles)
    assert recorded_mpp(dataset, None) == recorded_mpp(dataset, 0.5) == 0.5
    assert recorded_mpp([Row("a", blank(96))], 2) == 2
    with pytest.raises(InputError, match=r"--mpp is 1, but DATA records 0\.5"):
        recorded_mpp(dataset, 1)
    with pytest.raises(InputError, match="mixes scales"):
        recorded_mpp([*dataset, Row("b", blank(96), mpp=1)], None)
    assert recorded_mpp([*dataset, *dataset, Row("b", blank(192), mpp=0.25)], None) == 0.5


@pytest.mark.parametrize(
    ("pixels", "mpp", "fits"),
    [(96, 1, True), (96, 0.92, True), (1920, 0.05, True), (96, 0.5, False), (224, 1, False)],
)
def test_the_field_of_view_must_be_the_models(pixels, mpp, fits):
    row = Row("a.png", blank(pixels), mpp=mpp)
    if fits:
        check_scale([row], 96, 1)
        assert read_row(row, 96, mpp=1).pixels.shape == (96, 96, 3)
    else:
        with pytest.raises(InputError, match=r"a\.png.*wrong scale.*--mpp 1 --tile-size 96"):
            check_scale([row], 96, 1)
        assert "wrong scale" in str(read_row(row, 96, mpp=1))


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ((96, 6), "strip"),
        ((30, 96), "strip"),
        ((96, 60), "strip"),
        ((512, 200), "strip"),
        ((256, 150), "strip"),
        ((20, 20), "too small"),
        ((1152, 960), "pcir slide"),
        ((1024, 1024), "pcir slide"),
    ],
    ids=str,
)
def test_what_is_no_patch_is_rejected(size, cause):
    rejected = read_row(Row("a", blank(*size)), 96, patch_size=96)
    assert isinstance(rejected, ImageError)
    assert cause in str(rejected)
    assert read_row(Row("a", blank(*size), any_shape=True), 96).message.startswith("resized")


@pytest.mark.parametrize("size", [(224, 224), (50, 50), (96, 90), (700, 460), (768, 768)], ids=str)
def test_ordinary_patches_are_resized(size):
    assert read_row(Row("a", blank(*size)), 96).message == f"resized from {size[0]}×{size[1]}"


def test_a_model_takes_the_size_that_it_was_trained_on():
    assert read_row(Row("a", blank(1024)), 96, patch_size=1024).message.startswith("resized")
    assert read_row(Row("a", blank(16)), 96, patch_size=16).message.startswith("resized")


def as_format_1(bundle, folder, **fields):
    index = shutil.copytree(bundle, folder / "model") / "bundle.json"
    stored = json.loads(index.read_text()) | {"format_version": 1, **fields}
    del stored["patch_size"]
    index.write_text(json.dumps(stored))
    return pcir.load(index.parent)


def test_a_bundle_that_does_not_know_its_patch_size_rejects_regions(toy_bundle, tmp_path):
    scorer = as_format_1(toy_bundle, tmp_path, mpp=None)
    tile, *regions = scorer.score([blank(512), blank(1024), blank(2048, 1536), blank(4100)])
    assert tile.status == "ok"
    assert [(r.status, "pcir slide" in r.message) for r in regions] == [("rejected", True)] * 3


def test_a_released_bundle_with_a_scale_knows_its_patch_size(toy_bundle, tmp_path):
    scorer = as_format_1(toy_bundle, tmp_path, mpp=0.25 * 600 / 48, options={"mpp": 0.25})
    usual, region = scorer.score([blank(600), blank(1300)])
    assert (usual.status, usual.message) == ("ok", "resized from 600×600")
    assert region.status == "rejected"
