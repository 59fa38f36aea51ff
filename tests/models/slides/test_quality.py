import numpy as np
import pytest
from PIL import Image, ImageFilter

from pcir.data import open_data
from pcir.imaging.decode import read_image
from pcir.imaging.tissue import is_background
from pcir.slides import open_patches
from pcir.slides.tiling.quality import find_artefacts
from tests.models.slides.outputs import read_json, table
from tests.models.slides.pyramids import tissue, write_pyramid

GLASS_LEVEL = np.full(3, 210, np.uint8)
INKS = {
    "blue": (0.15, 0.3, 0.8),
    "green": (0.15, 0.65, 0.5),
    "red": (0.9, 0.2, 0.25),
    "black": (0.15, 0.15, 0.15),
}


def blurred(pixels, sigma=2.5):
    return np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(sigma)))


@pytest.mark.parametrize("ink", INKS)
def test_inked_tiles_are_artefacts_and_the_slide_gets_a_warning(ink, score, tmp_path):
    pixels = tissue(4, 6).copy()
    pixels[:48] = pixels[:48] * INKS[ink]
    path = write_pyramid(tmp_path / "a.tif", (288, 192), {(0, 0): pixels})
    folder = score(path)
    rows = [(r["status"], r["message"], r["is_anomaly"]) for r in table(folder).values()]
    assert rows[:6] == [("artefact", "ink", "false")] * 6
    assert {status for status, *_ in rows[6:]} == {"ok"}
    summary = read_json(folder / "summary.json")
    assert (summary["tiles"], summary["quality"], summary["causes"][0]) == (18, "warning", "ink")
    assert len(list(open_patches([path], mpp=1, tile_size=48))) == 18


@pytest.mark.parametrize("colour", [(220, 125, 130), (130, 60, 165), (240, 160, 65)])
def test_ink_of_any_colour_on_glass_is_not_called_out_of_focus(colour):
    tile = np.full((96, 96, 3), 243, np.uint8)
    tile[:, :50] = colour
    assert find_artefacts(blurred(tile)[None], GLASS_LEVEL) == ["ink"]


def test_a_slide_out_of_focus_is_unusable_and_has_no_score(score, tmp_path):
    folder = score(write_pyramid(tmp_path / "a.tif", (288, 192), {(0, 0): blurred(tissue(4, 6))}))
    summary = read_json(folder / "summary.json")
    assert (summary["quality"], summary["slide_score"], summary["flagged"]) == ("unusable", None, 0)
    assert "out of focus" in summary["message"]
    assert summary["drift_sums"]["count"] == 24


def test_real_ink_is_caught(real_data):
    inked = [read_image(path)[:, 256:] for path in sorted((real_data / "pen").glob("*.jpg"))]
    tiles = np.stack(
        [half[y : y + 96, x : x + 96] for half in inked for y in (0, 160) for x in (0, 160)]
    )
    assert find_artefacts(tiles, GLASS_LEVEL).count("ink") >= 0.9 * len(tiles)


@pytest.mark.parametrize("name", ["pcam", "colon"])
def test_real_tissue_is_not_taken_for_artefacts(name, real_data):
    rows = list(open_data(real_data / name / "valid.csv"))
    pixels, labels = np.stack([read_image(row.image) for row in rows]), [row.label for row in rows]
    is_tissue = ~is_background(pixels)
    found = np.array([kind is not None for kind in find_artefacts(pixels[is_tissue], GLASS_LEVEL)])
    is_tumour = np.array(labels)[is_tissue]
    assert found.mean() <= 0.01
    assert found[is_tumour].mean() <= found[~is_tumour].mean()
