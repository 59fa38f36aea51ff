import csv
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pcir import InputError
from pcir.data import open_data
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
    assert (read_image(rows[7].image) == tissue(4, 6)[48:96, 48:96]).all()
    assert (read_image(rows[24].image) == tissue(4, 6, seed=1)[:48, :48]).all()


def test_a_second_site_is_added_and_the_users_edits_are_kept(tile, make_slide, manifest):
    first = make_slide("a/1.tiff")
    tile(first, site="a")
    with manifest.open(newline="") as file:
        kept = [f"1,renamed,{row['path']},a" for row in csv.DictReader(file)][:5]
    edited = "\n".join(["\ufefflabel,Slide,path,site", *kept]).encode()
    manifest.write_bytes(edited)

    tile(make_slide("b/1.tiff", seed=1), site="b")
    tile(first, site="a")
    assert manifest.read_bytes().startswith(edited)
    labels = Counter((row.site, row.label) for row in open_data(manifest))
    assert labels == {("a", True): 5, ("b", None): 24}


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
    with pytest.raises(InputError, match=r"1 of 2 slides were left out: .*bad\.tiff"):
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
        ({"slide_mpp": 0.5}, "another --slide-mpp"),
        ({"max_tiles": 3}, "another --max-tiles"),
        ({"site": "other"}, 'already, as .* of site "st mary"'),
        ({"site": "st-mary"}, "spelled almost like"),
        ({"site": "NA"}, 'is read as "default"'),
    ],
)
def test_what_would_spoil_the_folder_is_refused(tile, make_slide, manifest, change, message):
    slide = make_slide()
    tile(slide, site="st mary")
    before = manifest.read_bytes()
    with pytest.raises(InputError, match=message):
        tile(slide, **{"site": "st mary", **change})
    assert manifest.read_bytes() == before


@pytest.mark.parametrize(
    "contents", [b"", b"path;site;slide\n", b"path\na.png\n", b"path,site,slide\na.png,k\xf6ln,1\n"]
)
def test_a_manifest_in_another_form_is_left_alone(tile, make_slide, manifest, contents):
    manifest.parent.mkdir()
    manifest.write_bytes(contents)
    with pytest.raises(InputError, match="cannot be added to"):
        tile(make_slide())
    assert manifest.read_bytes() == contents


def test_a_newer_format_is_refused(tile, make_slide, manifest):
    tile(make_slide())
    [record] = manifest.parent.glob("*/slide.json")
    record.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match=r"has format 3.*Upgrade"):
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


@pytest.mark.parametrize("left_over", [b"", b",,,,\r\n"])
def test_the_only_slide_can_be_cut_again_as_the_error_advises(
    tile, make_slide, manifest, left_over
):
    slide = make_slide()
    tile(slide)
    shutil.rmtree(next(manifest.parent.glob("slide-*")))
    manifest.write_bytes(manifest.read_bytes().splitlines(keepends=True)[0] + left_over)
    tile(slide, max_tiles=3)
    assert sites(manifest) == {"default": 3}


def test_rows_with_backslashes_are_not_listed_again(tile, make_slide, manifest):
    slide = make_slide()
    tile(slide)
    manifest.write_bytes(manifest.read_bytes().replace(b"/", b"\\"))
    tile(slide)
    assert sites(manifest) == {"default": 24}


def test_rows_that_train_would_leave_out_get_a_warning(tile, make_slide, manifest, caplog):
    tile(make_slide())
    assert "no split" not in caplog.text
    manifest.write_text("path,site,slide,split\na/0_0.png,default,a,train\n")
    tile(make_slide())
    assert "have no split" in caplog.text


def test_a_slides_results_are_not_taken_for_a_damaged_cut(tile, make_slide, manifest, toy_bundle):
    slide = make_slide()
    score_slides(toy_bundle, [slide], manifest.parent)
    with pytest.raises(InputError, match="results of `pcir slide`, choose another --out"):
        tile(slide)
