import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
from PIL import Image

from pcir import InputError
from pcir.batch.engine import Cancelled
from pcir.slides import open_slide, score_slides
from pcir.slides.resolution import model_mpp
from pcir.slides.tiling.grid import Grid
from pcir.slides.tiling.tissue_mask import find_tissue
from tests.commands import pcir
from tests.models.slides.outputs import SITE, read_csv, read_json, scores, table, timeless_rows
from tests.models.slides.pyramids import GLASS, damage, tissue, write_leica, write_pyramid


def test_every_output_gives_what_the_scorer_gives_for_the_patches(score, scorer, tmp_path):
    pixels = tissue(4, 6).copy()
    noise = np.random.default_rng(0).random((48, 48, 1)) * (250, 170, 240)
    pixels[48:96, 96:144] = noise
    folder = score(write_pyramid(tmp_path / "a.tiff", (400, 300), {(96, 48): pixels}))

    corners = [(x, y) for y in range(0, 192, 48) for x in range(0, 288, 48)]
    expected = scorer.score([pixels[y : y + 48, x : x + 48] for x, y in corners], SITE)
    rows = table(folder)
    assert list(rows) == [(96 + x, 48 + y) for x, y in corners]
    assert scores(folder) == pytest.approx([result.score for result in expected])
    assert rows[192, 96]["is_anomaly"] == "true"

    features = read_json(folder / "tiles.geojson")["features"]
    assert [feature["properties"]["measurements"] for feature in features] == [
        pytest.approx({"score": r.score, "p_value": r.p_value, "is_anomaly": int(r.is_anomaly)})
        for r in expected
    ]
    ring = [[96, 48], [144, 48], [144, 96], [96, 96], [96, 48]]
    assert features[0]["geometry"] == {"type": "Polygon", "coordinates": [ring]}

    summary = read_json(folder / "summary.json")
    flagged = sum(result.is_anomaly for result in expected)
    assert (summary["tiles"], summary["flagged_share"]) == (24, flagged / 24)
    assert (summary["format_version"], summary["model"]) == (3, scorer.bundle.model)

    picture = np.asarray(Image.open(folder / "heatmap.png"))
    red, _, blue = picture[96:144, 192:240].mean(axis=(0, 1))
    assert red > 180 > 60 > blue
    assert (picture[:48, :400] == GLASS).all()


def test_coordinates_start_at_the_bounds(score, scorer, tmp_path):
    pixels = tissue(4, 6)
    folder = score(write_leica(tmp_path / "a.scn", (3000, 4000), (1000, 2000), pixels))
    bounds = read_json(folder / "summary.json")["bounds"]
    assert bounds == {"x": 1000, "y": 2000, "width": 288, "height": 192}
    [first] = scorer.score([pixels[:48, :48]])
    assert float(table(folder)[0, 0]["score"]) == pytest.approx(first.score)
    [feature, *_] = read_json(folder / "tiles.geojson")["features"]
    assert feature["geometry"]["coordinates"][0][0] == [0, 0]


def test_tissue_at_the_far_edges_is_scored_without_padding(score, scorer, tmp_path):
    pixels = tissue(4, 6)[:70, :110]
    rows = table(score(write_pyramid(tmp_path / "a.tiff", (110, 70), {(0, 0): pixels})))
    assert list(rows) == [(x, y) for y in (0, 22) for x in (0, 48, 62)]
    [last] = scorer.score([pixels[22:, 62:]])
    assert float(rows[62, 22]["score"]) == pytest.approx(last.score)


def test_transparent_areas_lie_over_white(tmp_path):
    pieces = {(0, 0): tissue(1, 11)[:, :512], (1024, 0): tissue(1, 1)}
    path = write_pyramid(tmp_path / "a.tiff", (1536, 512), pieces, sparse=True)
    with open_slide(path) as slide:
        grid = Grid.over(slide, 48, 1.0)
        [straddling] = grid.read(np.array([10]))
    assert (straddling[:, :32] == pieces[0, 0][:, 480:]).all()
    assert (straddling[:, 32:] == 255).all()


@pytest.mark.parametrize(
    ("across", "down", "downsamples"), [(4, 4, (1, 4)), (2, 2, (1, 4)), (3, 3, (1,)), (2, 4, (1,))]
)
def test_one_tissue_scores_alike_at_any_resolution(score, tmp_path, across, down, downsamples):
    coarse = tissue(4, 6)
    fine = coarse.repeat(down, 0).repeat(across, 1)
    options = {"mpp": (1 / across, 1 / down), "downsamples": downsamples}
    a = write_pyramid(tmp_path / "a.tiff", (288, 192), {(0, 0): coarse})
    b = write_pyramid(tmp_path / "b.tiff", fine.shape[1::-1], {(0, 0): fine}, **options)
    assert scores(score(b)) == pytest.approx(scores(score(a)), rel=0.1)


def test_finds_each_speck_of_tissue_on_50000_pixels(score, tmp_path):
    corners = [(0, 0), (15_168, 32_448), (49_536, 49_536)]
    pieces = dict.fromkeys(corners, tissue(2, 2, zoom=4))
    options = {"mpp": 0.25, "downsamples": (1, 4, 16)}
    folder = score(write_pyramid(tmp_path / "a.tiff", (50_000, 50_000), pieces, **options))
    steps = [(0, 0), (192, 0), (0, 192), (192, 192)]
    assert list(table(folder)) == [(x + dx, y + dy) for x, y in corners for dx, dy in steps]
    assert Image.open(folder / "heatmap.png").width == 2048


def test_a_slide_without_small_levels_is_read_in_blocks(tmp_path, monkeypatch):
    pieces = {(2016, 1008): tissue(1, 1)}
    path = write_pyramid(tmp_path / "a.tiff", (2500, 1100), pieces, downsamples=(1,))
    with open_slide(path) as slide:
        boxes, read = [], slide.read
        monkeypatch.setattr(slide, "read", lambda box, level: boxes.append(box) or read(box, level))
        stained = find_tissue(Grid.over(slide, 48, 1.0)).stained
    assert np.argwhere(stained).tolist() == [[21, 42]]
    assert max(max(box.width, box.height) for box in boxes) <= 1024


@pytest.mark.parametrize("level", [0, 180, GLASS])
def test_black_grey_and_glass_are_no_tissue(score, tmp_path, level):
    pieces = {(0, 0): np.full((96, 96, 3), level, np.uint8)}
    folder = score(write_pyramid(tmp_path / "a.tiff", (200, 200), pieces))
    summary = read_json(folder / "summary.json")
    assert (summary["tiles"], summary["flagged_share"]) == (0, None)
    assert (summary["quality"], summary["slide_score"]) == ("unusable", None)
    assert read_json(folder / "tiles.geojson")["features"] == []


def test_the_tissue_mask_misses_no_tissue_on_a_real_slide(real_data):
    with open_slide(real_data / "slides" / "cmu_small_region.svs") as slide:
        grid = Grid.over(slide, 96, 0.97)
        mask = find_tissue(grid)
        found = {tile.number for tile in mask.tiles(np.flatnonzero(mask.stained))}
        assert found == {tile.number for tile in mask.tiles(range(mask.stained.size))}
    assert 50 < len(found) < mask.stained.size


@pytest.mark.parametrize(
    ("mpp", "cause"),
    [
        (None, "does not record its resolution.*--slide-mpp"),
        (352.8, "352.8 µm per pixel, which is not credible.*--slide-mpp"),
        (0.001, "not credible"),
        (4, "cannot supply the detail"),
        (0.1, "one tile needs 480×480"),
    ],
)
def test_a_slides_resolution_is_never_guessed(score, make_slide, mpp, cause):
    path = make_slide(mpp=mpp)
    with pytest.raises(InputError, match=f"slide.tiff.*{cause}"):
        score(path)
    if mpp in (4, 0.1):  # What a file credibly records, only a manifest overrides.
        with pytest.raises(InputError, match=cause):
            score(path, slide_mpp=1.0)
        path = path.with_name("slides.csv")
        path.write_text("path,mpp\nslide.tiff,1\n")
    assert len(table(score(path, slide_mpp=1.0))) == 24


@pytest.mark.parametrize("recorded", [None, 400])
def test_a_models_resolution_is_never_guessed(scorer, recorded):
    metadata = scorer.bundle.metadata.model_copy(update={"mpp": recorded})
    bundle = replace(scorer.bundle, metadata=metadata)
    for given in (None, 0, float("nan"), 1000):
        with pytest.raises(InputError, match="--model-mpp"):
            model_mpp(bundle, given)
    assert model_mpp(bundle, 0.97) == 0.97


def test_a_failed_run_keeps_the_earlier_results(score, make_slide, monkeypatch):
    folder = score(make_slide())
    (folder / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in folder.iterdir()}

    def no_space(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr("pcir.slides.results.folder.write_record", no_space)
        with pytest.raises(OSError, match="No space"):
            score(make_slide(), mpp=2.0)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    assert read_json(score(make_slide(), mpp=2.0) / "summary.json")["model_mpp"] == 2
    assert (folder / "notes.txt").read_text() == "mine"


def test_bad_slides_are_named_and_stop_no_others(toy_bundle, make_slide, tmp_path):
    Image.fromarray(tissue(4, 6)).save(tmp_path / "thumbnail.png")
    (tmp_path / "empty.svs").touch()
    (tmp_path / "nothing").mkdir()
    bad = {
        damage(make_slide("damaged.tiff", seed=2)): "is damaged",
        tmp_path / "thumbnail.png": "does not record its resolution",
        tmp_path / "empty.svs": "is not a slide",
        tmp_path / "missing.svs": "cannot be read: No such file",
        tmp_path / "nothing": "is not a file, nor a folder that holds slides",
    }
    namesakes = [make_slide("a/=1 é.tiff"), make_slide("b/=1 é.tiff", seed=1)]
    out = tmp_path / "out"
    options = ["--out", out, "--site", "Synthetic-A", "--false-alarm-rate", 0.1]
    done = pcir("slide", toy_bundle, *bad, *namesakes, *options, status=2)

    for path, cause in bad.items():
        assert f"{path} {cause}" in done.stderr
    assert "5 of 7 slides were left out" in done.stderr
    summaries = [read_json(folder / "summary.json") for folder in out.glob("[!.]*/")]
    assert sorted(summary["path"] for summary in summaries) == list(map(str, namesakes))
    for summary in summaries:
        assert summary["slide"].startswith("_1_é-")
        assert summary["slide"] in done.stdout
        assert (summary["site"], summary["false_alarm_rate"]) == (SITE, 0.1)
    qualities = [row["quality"] == "failed" for row in read_csv(out / "worklist.csv")]
    assert qualities == [False] * 2 + [True] * 5


def with_noise(places, rows=12, columns=12):
    pixels = tissue(rows, columns).copy()
    for row, column in places:
        part = pixels[48 * row : 48 * row + 48, 48 * column : 48 * column + 48]
        part[::2, ::2] //= 2
    return pixels


def test_a_cluster_leads_the_worklist_and_is_one_region(scorer, tmp_path):
    cluster = [(row, column) for row in (4, 5, 6) for column in (4, 5, 6)]
    slides = {"none": [], "scattered": [(4 * r - 15, 4 * c - 15) for r, c in cluster]}
    for name, places in (slides | {"cluster": cluster}).items():
        write_pyramid(tmp_path / "in" / f"{name}.tif", (576, 576), {(0, 0): with_noise(places)})
    worklist = score_slides(scorer, tmp_path / "in", tmp_path / "out", site=SITE)
    rows = read_csv(tmp_path / "out" / "worklist.csv")
    assert [row["slide"].split("-")[0] for row in rows] == ["cluster", "scattered", "none"]
    assert [float(row["slide_score"]) for row in rows] == [e.slide_score for e in worklist.entries]
    assert list(worklist.to_pandas()) == list(rows[0])
    assert {(row["p_value"], row["is_anomaly"]) for row in rows} == {("", "")}
    assert str(worklist).count("needs 19 of its normal slides") == 1
    assert (worklist.drift[SITE].slides, rows[0]["revision"]) == (3, scorer.bundle.revision)

    regions = read_json(tmp_path / "out" / rows[0]["folder"] / "regions.geojson")["features"]
    sizes = [region["properties"]["measurements"] for region in regions]
    assert sizes[0]["tiles"] >= 9
    assert sizes[0]["area_mm2"] == pytest.approx(sizes[0]["tiles"] * 0.048**2)
    assert float(rows[0]["largest_region_mm"]) == sizes[0]["length_mm"] >= 0.2036
    assert sum(size["tiles"] for size in sizes) == round(144 * float(rows[0]["flagged_share"]))


def test_a_cancelled_run_resumes_and_ends_as_an_unbroken_one(scorer, make_slide, tmp_path):
    slides = [make_slide(f"{seed}.tiff", seed=seed) for seed in range(3)]
    cancel, out = Event(), tmp_path / "out"
    with pytest.raises(Cancelled):
        score_slides(scorer, slides, out, cancel=cancel, on_slide=lambda *_: cancel.set())
    resumed = score_slides(scorer, slides, out)
    unbroken = score_slides(scorer, slides, tmp_path / "unbroken")
    assert (resumed.resumed, resumed.drift) == (1, unbroken.drift)
    assert timeless_rows(out) == timeless_rows(tmp_path / "unbroken")
    assert score_slides(scorer, slides, out, false_alarm_rate=0.2).resumed == 0


def test_runs_at_the_same_time_share_one_worklist(scorer, make_slide, tmp_path):
    slides = [make_slide(f"{seed}.tiff", seed=seed) for seed in range(3)]
    with ThreadPoolExecutor() as pool:
        runs = [slides[:2], slides[1:]]
        done = list(pool.map(lambda some: score_slides(scorer, some, tmp_path / "out"), runs))
    assert sum(worklist.resumed for worklist in done) == 1
    paths = [row["path"] for row in read_csv(tmp_path / "out" / "worklist.csv")]
    assert sorted(paths) == list(map(str, slides))


def test_a_kill_leaves_the_earlier_results_whole(score, toy_bundle, make_slide):
    slide = make_slide()
    folder = score(slide)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    program = f"""if True:
        import os, pcir.slides.results.folder as results
        results.write_record = lambda *_: os.kill(os.getpid(), 9)
        import pcir.slides
        pcir.slides.score_slides({str(toy_bundle)!r}, {str(slide)!r}, {str(folder.parent)!r})"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
    score(slide, mpp=2.0)
    assert not list(folder.parent.glob(".*"))


def test_edited_results_are_never_lost(score, scorer, make_slide, tmp_path):
    slide = make_slide()
    folder = score(slide)
    corrected = (folder / "tiles.geojson").read_text().replace("Not flagged", "Tumor", 1)
    (folder / "tiles.geojson").write_text(corrected)
    (folder.parent / "worklist.csv").write_text(f"path,notes\n{slide},seen\n")

    with pytest.raises(InputError, match="would destroy the input"):
        score_slides(scorer, folder.parent / "worklist.csv", folder.parent)
    (tmp_path / "slides.csv").write_text(f"path,annotations\n{slide},{folder}/tiles.geojson\n")
    [entry] = score_slides(scorer, tmp_path / "slides.csv", folder.parent).entries
    assert "would destroy the input" in entry.message

    score(slide, mpp=2.0)
    assert [file.read_text() for file in folder.glob("*.edited-*")] == [corrected]
    [kept] = folder.parent.glob("*.edited-*")
    assert kept.read_text().endswith("seen\n")


@pytest.mark.system
def test_ray_gives_the_local_worklist(toy_bundle, make_slide, tmp_path):
    """Ray only ever starts in a network namespace that has nothing but loopback."""
    slides = [make_slide("a.tiff"), make_slide("b.tiff", seed=1), tmp_path / "missing.svs"]
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    isolated += ["sh", "-c", 'ip link set lo up && "$@"', "sh", sys.executable, "-m", "pcir_cli"]
    command = ["slide", toy_bundle, *slides, "--out", tmp_path / "ray", "--ray", "local"]
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        environment = os.environ | {"TMPDIR": short}
        done = subprocess.run([*isolated, *command], env=environment, check=False, timeout=900)
    assert done.returncode == 2
    score_slides(toy_bundle, slides, tmp_path / "local")
    assert timeless_rows(tmp_path / "ray") == timeless_rows(tmp_path / "local")
    assert score_slides(toy_bundle, slides, tmp_path / "ray").resumed == 2


def test_a_name_that_is_not_utf8_is_listed(scorer, make_slide, tmp_path):
    [entry] = score_slides(scorer, make_slide(os.fsdecode(b"k\xf6ln.tiff")), tmp_path).entries
    assert (entry.tiles, read_csv(tmp_path / "worklist.csv")[0]["slide"][:5]) == (24, "k_ln-")
