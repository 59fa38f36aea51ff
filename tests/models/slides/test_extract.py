import csv
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pcir import InputError
from pcir.data import Declared, open_data, select_for_fitting
from pcir.imaging.decode import read_image
from pcir.slides import open_patches
from pcir.slides.tiling.grid import spread_order
from pcir_cli.commands import slide as command
from tests.commands import pcir
from tests.models.slides.outlined import feature
from tests.models.slides.outputs import read_csv
from tests.models.slides.pyramids import damage, tissue, write_pyramid

RELEASED = Path(__file__).parents[2] / "release/stored/0.2.0/tiles"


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
    command.slide(toy_bundle, [slide], manifest.parent)
    with pytest.raises(InputError, match="results of `pcir slide`, choose another --out"):
        tile(slide)


def edit(manifest, change, delimiter=","):
    """Save the rows that `change` returns, with a column of notes, as a spreadsheet would."""
    rows = [row | {"notes": "köln"} for row in change(read_csv(manifest))]
    with manifest.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.DictWriter(file, rows[0], delimiter=delimiter)
        table.writeheader()
        table.writerows(rows)
    return manifest.read_bytes()


def fitted(folder):
    """What training takes from a tiles folder."""
    dataset = select_for_fitting(open_patches(folder, mpp=None, tile_size=48), Declared())
    return [(r.path, r.site, r.slide, r.patient, r.label, r.slide_label) for r in dataset]


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize(
    "change",
    [
        lambda rows: [rows[0] | {"label": "Tumor"}, *rows[1:]],
        lambda rows: [row | {"label": "", "slide_label": "1"} for row in rows[:24]] + rows[24:],
        lambda rows: [row | {"site": "leiden", "patient": "007"} for row in rows],
        lambda rows: rows[1:],
        lambda rows: rows[24:],
    ],
    ids=["a label", "a diagnosis", "names", "a deleted row", "a deleted slide"],
)
def test_corrections_outlast_later_runs(tile, make_slide, manifest, change, delimiter):
    slides = [make_slide(f"{name}.tiff", seed=seed) for seed, name in enumerate("abc")]
    tile(slides[0], all_normal=True)
    tile(*slides[:2], all_normal=True)
    assert not list(manifest.parent.glob("*.edited-*"))
    edited = edit(manifest, change, delimiter)
    corrected = fitted(manifest.parent)
    for _ in range(2):
        tile(*slides, all_normal=True)
        assert fitted(manifest.parent)[:-24] == corrected
        manifest.unlink()  # The corrections are in the slides' records now.
    assert [kept.read_bytes() for kept in manifest.parent.glob("*.edited-*")] == [edited]


@pytest.mark.parametrize(("typed", "diagnosis"), [("tumor", True), ("", None)])
def test_tiles_are_normal_no_longer_than_their_slide(tile, make_slide, manifest, typed, diagnosis):
    tile(*(slides := [make_slide("a.tiff"), make_slide("b.tiff", seed=1)]), all_normal=True)
    edit(manifest, lambda rows: [row | {"slide_label": typed} for row in rows[:24]] + rows[24:])
    for _ in range(2):
        labels = [row[-2:] for row in fitted(manifest.parent)]
        assert labels == [(None, diagnosis)] * 24 + [(False, False)] * 24
        tile(*slides, all_normal=True)


def test_a_tile_that_was_reviewed_on_its_own_keeps_its_label(tile, make_slide, manifest):
    tile(make_slide(), all_normal=True)
    edit(manifest, lambda rows: [row | {"slide_label": "", "sampling": "random"} for row in rows])
    assert [row[-2:] for row in fitted(manifest)] == [(False, None)] * 24


def test_outlined_normal_tiles_outlast_a_corrected_diagnosis(tile, make_slide, manifest):
    (slide := make_slide()).with_suffix(".geojson").write_text(json.dumps(feature("Normal", 0, 0)))
    tile(slide)
    edit(manifest, lambda rows: [row | {"slide_label": "1"} for row in rows])
    assert Counter(row[-2:] for row in fitted(manifest)) == {(False, True): 1, (None, True): 23}


@pytest.mark.parametrize(("scanned_at", "is_alike"), [(1, True), (0.25, True), (0.243, False)])
def test_tiles_that_were_resampled_otherwise_are_not_added_to(
    tile, make_slide, manifest, scanned_at, is_alike
):
    shutil.copytree(RELEASED, manifest.parent)
    [record] = manifest.parent.glob("*/slide.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"slide_mpp": [scanned_at] * 2}))
    if not is_alike:
        with pytest.raises(InputError, match=r"resampled.*another --out.*--force"):
            tile(make_slide())
        assert sites(manifest) == {"synthetic-a": 2}
    tile(make_slide(), force=not is_alike)
    assert sites(manifest) == {"synthetic-a": 2, "default": 24}


def test_a_correction_can_be_taken_back(tile, make_slide, manifest):
    tile(slide := make_slide(), all_normal=True)
    first = manifest.read_bytes()
    for text in (first.replace(b",0,0,", b",1,1,"), first):
        manifest.write_bytes(text)
        tile(slide, all_normal=True)
        assert manifest.read_bytes() == text
    assert b",0,0," in first


def test_a_label_typed_into_an_earlier_releases_manifest_is_kept(tile, make_slide, manifest):
    shutil.copytree(RELEASED, manifest.parent)
    edit(manifest, lambda rows: [row | {"label": at} for at, row in enumerate(rows)])
    corrected = fitted(manifest.parent)
    tile(make_slide("second.tiff"), all_normal=True)
    assert [label for *_, label, _ in corrected] == [False, True]
    assert fitted(manifest.parent)[:-24] == corrected


@pytest.mark.parametrize("edited", [b"path,label\na.png,maybe\n", b"path,notes\na.png,k\xf6ln\n"])
def test_edits_that_cannot_be_read_stop_the_run(tile, make_slide, manifest, edited):
    tile(slide := make_slide())
    manifest.write_bytes(edited)
    with pytest.raises(InputError, match=r"edits cannot be kept.*line 2"):
        tile(slide)
    assert manifest.read_bytes() == edited


def test_a_slide_is_cut_again_once_its_folder_is_deleted(tile, make_slide, manifest):
    tile(slide := make_slide())
    edit(manifest, lambda rows: [rows[0] | {"site": "other"}])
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
