import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from pcir import InputError
from pcir.data import open_data
from pcir.imaging.decode import read_image
from pcir.imaging.tissue import is_background
from pcir.slides import open_patches
from pcir.slides.tiling.quality import find_artefacts
from tests.models.slides.outputs import read_json, table
from tests.models.slides.pyramids import tissue, write_aperio, write_pyramid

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


def lose_tiles(path, level, numbers, *, zeroed=False):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        page = tiff.pages[level]
        lengths = list(page.databytecounts)
        for number in numbers:
            tiff.filehandle.seek(page.dataoffsets[number])
            tiff.filehandle.write(bytes(lengths[number]))
            lengths[number] *= zeroed
        page.tags["TileByteCounts"].overwrite(lengths)
    return path


def large_scan(write, path, **options):
    """8×12 tiles of tissue, in 6×9 stored tiles."""
    return write(path, (1152, 768), {(0, 0): tissue(8, 12, zoom=2)}, mpp=0.5, stored=128, **options)


@pytest.mark.parametrize(
    ("write", "downsamples", "zeroed"),
    [
        (write_aperio, (1, 2), False),
        (write_aperio, (1, 2), True),  # In a level that is not read.
        (write_aperio, (1,), False),
        (write_pyramid, (1, 2), False),
        (write_pyramid, (1,), False),  # A TIFF may leave out glass, but not amid the tissue.
    ],
)
def test_a_slide_with_lost_tiles_is_not_ok(write, downsamples, zeroed, score, tmp_path):
    path = large_scan(write, tmp_path / "a.svs", downsamples=downsamples)
    folder = score(lose_tiles(path, 0, [21], zeroed=zeroed))
    summary = read_json(folder / "summary.json")
    assert summary["quality"] != "ok"
    assert "missing" in summary["causes"]
    assert "missing or zeroed" in table(folder)[384, 288]["message"]


def test_a_small_level_that_lacks_tiles_is_not_used(score, tmp_path):
    path = lose_tiles(large_scan(write_aperio, tmp_path / "a.svs", downsamples=(1, 2)), 1, [6])
    assert len(table(score(path))) == 96


@pytest.mark.parametrize("layout", [{}, {"tile": (64, 64)}, {"rowsperstrip": 1}])
@pytest.mark.parametrize("compression", [None, "zlib", "jpeg"])
def test_a_file_whose_second_half_is_zeros_has_no_score(layout, compression, score, tmp_path):
    layout = (
        {"rowsperstrip": 16} if compression == "jpeg" and layout.get("rowsperstrip") else layout
    )
    tifffile.imwrite(path := tmp_path / "a.tif", tissue(8, 12), compression=compression, **layout)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    if compression:
        with pytest.raises(InputError, match=r"is damaged \(a tile's bytes are zeros"):
            score(path, slide_mpp=1)
    else:
        summary = read_json(score(path, slide_mpp=1) / "summary.json")
        assert (summary["quality"], summary["slide_score"]) == ("unusable", None)
        assert "missing or zeroed" in summary["message"]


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
