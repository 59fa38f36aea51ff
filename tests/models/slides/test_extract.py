import csv
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pcir import InputError
from pcir.data import Declared, open_data, select_for_fitting
from pcir.imaging.decode import read_image
from pcir.slides.tiling.grid import spread_order
from pcir_cli.commands import tile as command
from pcir_cli.commands.slide import slide as score_slides
from tests.commands import pcir
from tests.models.slides.pyramids import damage, tissue, write_pyramid


@pytest.fixture
def manifest(tmp_path):
    return tmp_path / "tiles" / "manifest.csv"


@pytest.fixture
def tile(manifest):
    def run(*slides, mpp=1.0, tile_size=48, **options):
        command.tile(list(slides), manifest.parent, mpp, tile_size=tile_size, **options)

    return run


def sites(manifest):
    return Counter(row.site for row in open_data(manifest))


def test_the_manifest_is_data_and_the_tiles_are_exact(make_slide, manifest):
    options = ["--out", manifest.parent, "--mpp", 1, "--tile-size", 48, "--site", "Utrecht, NL"]
    pcir("tile", make_slide("a/1.tiff"), make_slide("b/1.tiff", seed=1), *options)
    rows = list(open_data(manifest))
    assert {(row.site, row.label) for row in rows} == {("utrecht, nl", None)}
    assert list(Counter(row.slide for row in rows).values()) == [24, 24]
    assert {read_image(rows[at].image).tobytes() for at in (7, 31)} == {
        tissue(4, 6, seed=seed)[48:96, 48:96].tobytes() for seed in (0, 1)
    }


def test_a_slide_is_listed_once_whatever_it_is_called(tile, make_slide, manifest, tmp_path):
    slide = make_slide()
    copy = tmp_path / "copy.tiff"
    shutil.copy(slide, copy)
    tile(slide, copy, slide)
    tile(copy)
    assert sites(manifest) == {"default": 24}


def test_runs_at_the_same_time_lose_no_rows(tile, make_slide, manifest):
    slides = {site: make_slide(f"{site}.tiff", seed=seed) for seed, site in enumerate("abc")}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda site: tile(slides[site], site=site), slides))
    assert sites(manifest) == dict.fromkeys("abc", 24)


def test_a_killed_run_is_completed(tile, make_slide, manifest):
    slides = [make_slide("a.tiff"), make_slide("b.tiff", seed=1)]
    tile(*slides)
    unbroken = manifest.read_bytes()
    # As a kill during the second slide leaves it.
    manifest.unlink()
    [second] = manifest.parent.glob("b-*")
    (second / "1_1.png").touch()
    second.rename(manifest.parent / f".{second.name}.tmp")
    tile(*slides)
    assert manifest.read_bytes() == unbroken


def test_a_damaged_slide_leaves_nothing_and_stops_no_other(tile, make_slide, manifest):
    with pytest.raises(InputError, match="1 of 2 slides were left out"):
        tile(damage(make_slide("bad.tiff", seed=1)), make_slide())
    assert sites(manifest) == {"default": 24}
    assert not list(manifest.parent.glob("bad*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mpp": 2.0}, "holds tiles cut with --mpp 1.0 --tile-size 48"),
        ({"tile_size": 96}, "holds tiles cut with"),
        ({"mpp": 0.0}, "--mpp is 0"),
        ({"slide_mpp": float("inf")}, "--slide-mpp is inf"),
        ({"slide_mpp": 0.5}, "another slide_mpp"),
        ({"max_tiles": 3}, "another max_tiles"),
        ({"site": "other"}, "cut before with another site"),
        ({"site": "st-mary"}, "spelled almost like"),
        ({"site": "NA"}, 'is read as "default"'),
    ],
)
def test_what_would_spoil_the_folder_is_refused(tile, make_slide, manifest, change, message):
    slide = make_slide(mpp=None)
    tile(slide, site="st mary", slide_mpp=1.0)
    before = manifest.read_bytes()
    with pytest.raises(InputError, match=message):
        tile(slide, **{"site": "st mary", "slide_mpp": 1.0, **change})
    assert manifest.read_bytes() == before


def test_a_newer_format_is_refused(tile, make_slide, manifest):
    tile(make_slide())
    [record] = manifest.parent.glob("*/slide.json")
    record.write_text(json.dumps({"format_version": 4}))
    with pytest.raises(InputError, match=r"has format 4.*Upgrade"):
        tile(make_slide(seed=1))


def test_the_cap_is_filled_with_tissue_from_every_piece(tile, manifest, tmp_path):
    tinted_glass = np.full((192, 288, 3), (245, 225, 240), np.uint8)
    pieces = {(0, 0): tissue(4, 6), (384, 384): tissue(4, 6), (384, 0): tinted_glass}
    tile(write_pyramid(tmp_path / "a.tiff", (768, 768), pieces), max_tiles=10)
    with manifest.open(newline="") as file:
        rows = csv.DictReader(file)
        found = Counter((int(row["x"]) // 384, int(row["y"]) // 384) for row in rows)
    assert found.total() == 10
    assert min(found[0, 0], found[1, 1]) >= 4
    assert found[1, 0] == 0


@pytest.mark.parametrize("cap", [32, 160, 1000])
def test_every_beginning_of_the_order_is_even(cap):
    order = spread_order(np.ones((64, 64), bool))
    assert sorted(order) == list(range(64 * 64))
    rows, columns = np.divmod(order[:cap], 64)
    in_each_sixteenth = np.bincount(rows // 16 * 4 + columns // 16, minlength=16)
    assert np.abs(in_each_sixteenth - cap / 16).max() <= 2


def test_a_slides_results_are_not_taken_for_a_damaged_cut(tile, make_slide, manifest, toy_bundle):
    slide = make_slide()
    score_slides(toy_bundle, [slide], manifest.parent)
    with pytest.raises(InputError, match="results of `pcir slide`, choose another --out"):
        tile(slide)


@pytest.mark.parametrize("edited", [b"", b"path;site;slide\n", b"path,notes\na.png,k\xf6ln\n"])
def test_the_manifest_is_written_afresh_and_an_edited_one_is_kept(
    tile, make_slide, manifest, edited
):
    tile(make_slide("a.tiff"), site="a")
    tile(make_slide("b.tiff", seed=1), site="b")
    assert not list(manifest.parent.glob("*.edited-*"))
    manifest.write_bytes(edited)
    tile(make_slide("c.tiff", seed=2), site="c")
    assert sites(manifest) == dict.fromkeys("abc", 24)
    assert [kept.read_bytes() for kept in manifest.parent.glob("*.edited-*")] == [edited]


def test_a_slide_is_cut_again_once_its_folder_is_deleted(tile, make_slide, manifest):
    tile(slide := make_slide())
    shutil.rmtree(next(manifest.parent.glob("slide-*")))
    tile(slide, max_tiles=3)
    assert sites(manifest) == {"default": 3}


def test_tiles_are_unknown_until_their_slide_has_a_diagnosis(tile, make_slide, manifest):
    tile(slide := make_slide())
    with pytest.raises(InputError, match="never assumed to be normal"):
        select_for_fitting(open_data(manifest), Declared())
    with pytest.raises(InputError, match="cut before with another diagnosis"):
        tile(slide, all_normal=True)
    shutil.rmtree(manifest.parent)
    tile(slide, all_normal=True)
    assert Counter(row.label for row in open_data(manifest)) == {False: 24}
    (listing := slide.with_name("slides.csv")).write_text("path,label\nslide.tiff,tumor\n")
    with pytest.raises(InputError, match="both normal and anomalous, counting --all-normal"):
        tile(listing, all_normal=True)


def test_a_slide_that_lacks_a_tile_amid_its_tissue_is_not_cut(tile, tmp_path):
    block = np.tile(tissue(4, 4), (3, 3, 1))[:512, :512]
    around = {(512 * x, 512 * y): block for x, y in np.ndindex(3, 3) if (x, y) != (1, 1)}
    with pytest.raises(InputError, match="has missing tiles"):
        tile(write_pyramid(tmp_path / "a.tiff", (1536, 1536), around, sparse=True))
