import struct
from dataclasses import replace

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image, ImageCms

from pcir import InputError, Scorer
from pcir.slides import Box, is_slides, open_patches, open_slide, score_slides
from pcir.slides.readers.pyramid import infer_downsample
from pcir.slides.sources import list_slides
from tests.models.slides.outputs import read_json, table
from tests.models.slides.pyramids import GLASS, tissue, write_aperio, write_dicom, write_pyramid

PIECES = {(96, 48): tissue(4, 6)}
CORNERS = [(x, y) for y in range(48, 240, 48) for x in range(96, 384, 48)]
RGB = np.pad(tissue(4, 6), [(48, 80), (96, 64), (0, 0)], constant_values=GLASS)
PLANES = np.moveaxis(RGB, -1, 0)
PER_CM = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}


def ome(pixels=RGB, axes="YXS", names=None, size=1.0, unit="µm", **options):
    def write(folder):
        metadata = {"axes": axes, **({"Channel": {"Name": names}} if names else {})}
        for axis in "XY":
            metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
        tags = {
            "photometric": "rgb" if "S" in axes else "minisblack",
            "tile": (128, 128),
            **options,
        }
        halved = tuple(slice(None, None, 2 if axis in "XY" else 1) for axis in axes)
        with tifffile.TiffWriter(folder / "a.ome.tif") as tiff:
            tiff.write(pixels, subifds=1, metadata=metadata, **tags)
            tiff.write(pixels[halved], subfiletype=1, **tags)
            tiff.write(RGB[::8, ::8], metadata={"Name": "label"})
        return folder / "a.ome.tif"

    return write


def tiff(pixels=RGB, **options):
    return lambda folder: tifffile.imwrite(folder / "a.tif", pixels, **options) or folder / "a.tif"


def picture(name, **options):
    def write(folder):
        Image.fromarray(RGB).save(folder / name, dpi=(25_400, 25_400), **options)
        return folder / name

    return write


def thumbnail_first(folder):
    with tifffile.TiffWriter(folder / "a.tif") as file:
        file.write(RGB[::4, ::4], metadata=None)
        file.write(RGB, metadata=None, **PER_CM)
    return folder / "a.tif"


LOSSLESS = {
    "OME": ome(),
    "OME in nm": ome(size=1000, unit="nm"),
    "OME in mm, big strips": ome(size=0.001, unit="mm", tile=None),
    "OME, JPEG 2000": ome(compression="jpeg2000"),
    "OME, planar": ome(PLANES, "SYX", planarconfig="separate"),
    "OME, unnamed planes": ome(PLANES, "CYX"),
    "OME, numbered planes": ome(PLANES, "CYX", ["Channel 1", "Channel 2", "Channel 3"]),
    "OME, planes as BGR": ome(PLANES[::-1], "CYX", ["Blue", "Green", "Red"]),
    "OME, focus stack": ome(np.stack([RGB // 2, RGB, RGB // 3]), "ZYXS"),
    "OME, 16 bits": ome(RGB.astype(np.uint16) * 257),
    "strips": tiff(rowsperstrip=7, compression="lzw", **PER_CM),
    "three pages": tiff(PLANES, photometric="minisblack", metadata=None, **PER_CM),
    "alpha": tiff(np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)]), **PER_CM),
    "ImageJ": tiff(imagej=True, resolution=(1, 1), metadata={"unit": "micron"}),
    "thumbnail first": thumbnail_first,
    "PNG": picture("a.png"),
}
LOSSY = {
    "JPEG": picture("a.jpg", quality=90, subsampling=0),
    "OME, JPEG": ome(compression="jpeg"),
    "Aperio": lambda folder: write_aperio(folder / "a.svs", (448, 320), PIECES),
    "Aperio, with gaps": lambda folder: write_aperio(
        folder / "a.svs", (960, 320), PIECES, sparse=True
    ),
    "DICOM": lambda folder: write_dicom(folder, (448, 320), PIECES) / "1-96.dcm",
}


@pytest.mark.parametrize("kind", LOSSLESS | LOSSY)
def test_every_container_gives_the_same_pixels_and_tiles(kind, score, tmp_path):
    path = (LOSSLESS | LOSSY)[kind](tmp_path)
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx((1, 1), rel=1e-4)
        assert "OME" not in kind or list(slide.downsamples) == [1, 2]
        error = np.abs(slide.read(Box(90, 40, 300, 250), 0) - RGB[40:290, 90:390].astype(int))
    assert error.mean() <= (0 if kind in LOSSLESS else 4)
    assert list(table(score(path))) == CORNERS


@pytest.mark.parametrize("write", [write_dicom, write_pyramid])
def test_padded_levels_are_read_at_their_true_scale(write, score, tmp_path):
    pieces = {(7680, 1920): tissue(2, 3, zoom=2)}
    options = {"mpp": 0.5, "downsamples": (1, 2, 4), "padded": True}
    path = write(tmp_path / "a", (8300, 2300), pieces, **options)
    folder = score(path)
    assert list(table(folder)) == [(x, y) for y in (1920, 2016) for x in (7680, 7776, 7872)]
    with open_slide(read_json(folder / "summary.json")["file"]) as slide:
        assert list(slide.downsamples) == [1, 2, 4]
        tile = slide.read_tile(Box(7776, 1920, 96, 96), 48)
    exact = write(tmp_path / "b", (8704, 2560), pieces, **options | {"padded": False})
    with open_slide(list_slides(exact).slides[0].file) as slide:
        assert (tile == slide.read_tile(Box(7776, 1920, 96, 96), 48)).all()


@pytest.mark.parametrize(
    ("base", "level", "scale"),
    [((46_000, 32_914), (2875, 2057), 16), ((3072, 3072), (1024, 1024), None)],
)
def test_a_level_whose_scale_is_in_doubt_is_not_used(base, level, scale):
    assert infer_downsample(base, level, (512, 512)) == scale


@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_a_dicom_series_is_one_slide_however_it_is_given(suffix, tmp_path):
    for series in (1, 2):
        write_dicom(tmp_path / "case", (448, 320), PIECES, series=series, suffix=suffix)
    largest = [tmp_path / "case" / f"{series}-99{suffix}" for series in (1, 2)]
    for given in (tmp_path, sorted((tmp_path / "case").iterdir())):
        assert [slide.file for slide in list_slides(given).slides] == largest
    assert is_slides(tmp_path)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (ome(PLANES, "CYX", ["DAPI", "FITC", "Cy5"]), "its channels are DAPI, FITC, Cy5"),
        (ome(np.concatenate([PLANES, PLANES]), "CYX"), "it has 6 planes"),
        (ome(RGB.astype(np.float32)), "its samples are float32"),
        (ome(photometric="ycbcr", subsampling=(1, 1)), "its colours are YCBCR"),
    ],
)
def test_a_sound_file_is_called_unsupported_and_not_damaged(write, cause, tmp_path):
    with pytest.raises(InputError, match=f"a.ome.tif is unsupported: {cause}"):
        open_slide(write(tmp_path))


@pytest.mark.parametrize("own", ["", 'UUID="urn:uuid:1"'])
def test_planes_in_another_file_are_not_followed(own, tmp_path):
    other = ome()(tmp_path)
    xml = (
        f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" {own}><Image><Pixels>'
        f'<TiffData><UUID FileName="{other.name}">urn:uuid:2</UUID></TiffData>'
        "</Pixels></Image></OME>"
    )
    with pytest.raises(InputError, match="planes in another file"):
        open_slide(tiff(description=xml, metadata=None)(tmp_path))


def test_a_file_that_is_cut_short_is_named(tmp_path):
    path = write_pyramid(tmp_path / "a.tif", (448, 320), PIECES, downsamples=(1,), jpeg=True)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match="is cut short"):
        open_slide(path)


@pytest.mark.parametrize("glass", [(224, 217, 203), (228, 205, 220), (190, 200, 215), 180, 255])
def test_tissue_is_found_against_the_slides_own_glass(glass, score, tmp_path):
    def seen(pixels):
        return (pixels * (np.array(glass) / 255)).astype(np.uint8)

    pieces = {(96, 48): seen(tissue(4, 6)), (0, 288): np.zeros((48, 200, 3), np.uint8)}
    path = write_pyramid(tmp_path / "a.tif", (1100, 336), pieces, glass=glass, sparse=True)
    assert list(table(score(path))) == CORNERS


def test_a_shadow_is_not_taken_for_the_glass(score, tmp_path):
    pieces = {
        (96, 48): 255 - (255 - tissue(4, 6)) // 3,
        (600, 0): np.full((336, 500, 3), 170, "u1"),
    }
    path = write_pyramid(tmp_path / "a.tif", (1100, 336), pieces, glass=255)
    assert list(table(score(path))) == CORNERS


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    struct.pack_into("4s", profile, red, b"bXYZ")
    struct.pack_into("4s", profile, blue, b"rXYZ")
    return bytes(profile)


@pytest.mark.parametrize("write", [write_pyramid, write_aperio])
def test_the_icc_policy_is_the_same_in_training_and_scoring(write, scorer, tmp_path):
    path = write(tmp_path / "a.svs", (960, 320), PIECES, sparse=True, iccprofile=swapped_profile())
    pixels = {}
    for icc in ("ignore", "srgb"):
        row = next(iter(open_patches(path, mpp=1, tile_size=48, icc=icc, whole=True)))
        pixels[icc] = row.image.read().astype(int)
        metadata = scorer.bundle.metadata.model_copy(update={"icc": icc})
        model = Scorer(replace(scorer.bundle, metadata=metadata), scorer.runtime)
        [entry] = score_slides(model, path, tmp_path / icc).entries
        scored = table(tmp_path / icc / entry.folder)[row.image.box[:2]]
        assert float(scored["score"]) == pytest.approx(scorer.score([row.image])[0].score)
    assert np.abs(pixels["srgb"] - pixels["ignore"][..., ::-1]).max() <= 2


def test_a_real_aperio_slide_has_openslides_pixels(real_data):
    path = real_data / "slides" / "cmu_small_region.svs"
    with open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        expected = np.array(reference.read_region((900, 1000), 0, (700, 700)))[..., :3]
        assert (slide.read(Box(900, 1000, 700, 700), 0) == expected).all()
        assert slide.mpp == (0.499, 0.499)


def test_a_large_box_is_scaled_in_blocks(tmp_path):
    path = write_pyramid(tmp_path / "a.tif", (2400, 1200), {(1000, 1000): RGB}, downsamples=(1,))
    with open_slide(path) as slide:
        whole = Image.fromarray(slide.read(slide.bounds, 0)).reduce(8)
        scaled = slide.read_scaled(slide.bounds, (300, 150))
    assert np.abs(np.array(scaled, int) - np.array(whole)).max() <= 1


def test_the_field_slides_give_their_tiles(real_data):
    found = {}
    for path in sorted((real_data / "field").glob("*/a_*")):
        if is_slides(path, 96) and path.parent.name != "sound_called_damaged":
            found[path.name] = len(list(open_patches(path, mpp=0.97, tile_size=96)))
    assert len(found) >= 8
    assert found == dict.fromkeys(found, 30)
    with pytest.raises(InputError, match="is an unsupported variant"):
        open_slide(real_data / "field/sound_called_damaged/a_inset_overview.scn")
