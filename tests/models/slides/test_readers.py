import math
import struct
from dataclasses import replace
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image, ImageCms, ImageFilter
from pydicom.uid import (
    JPEG2000,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    JPEG2000Lossless,
    JPEGBaseline8Bit,
    JPEGLSLossless,
)

from pcir import InputError, Scorer
from pcir.slides import Box, is_slides, open_patches, open_slide, score_slides
from pcir.slides.readers.pyramid import infer_downsample
from pcir.slides.sources import list_slides
from pcir.slides.tiling.grid import Grid
from pcir.slides.tiling.tissue_mask import find_tissue
from tests.models.slides.outputs import read_json, table
from tests.models.slides.pyramids import (
    GLASS,
    careful_tile,
    dataset,
    tissue,
    write_aperio,
    write_dicom,
    write_instance,
    write_pyramid,
)

PIECES = {(96, 48): tissue(4, 6)}
CORNERS = [(x, y) for y in range(48, 240, 48) for x in range(96, 384, 48)]
RGB = np.pad(tissue(4, 6), [(48, 80), (96, 64), (0, 0)], constant_values=GLASS)
PLANES = np.moveaxis(RGB, -1, 0)
SOFT = np.asarray(Image.fromarray(RGB).filter(ImageFilter.GaussianBlur(1.5)))
WIDE = tissue(8, 12, seed=1)
SIZE = RGB.shape[1::-1]
PER_CM = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}


def ome(pixels=RGB, axes="YXS", names=None, size=1.0, unit="µm", bits=None, **options):
    def write(folder):
        metadata = {"axes": axes, **({"Channel": {"Name": names}} if names else {})}
        metadata |= {"SignificantBits": bits} if bits else {}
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


def scans(*images, name="a.ome.tif"):
    """A TIFF of several images, each as its name, its pixels and their size in µm."""

    def write(folder):
        with tifffile.TiffWriter(folder / name) as file:
            for title, pixels, mpp in images:
                sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
                tags = {"metadata": {"Name": title, **sizes}}
                if "ome" not in name:
                    tags = {"metadata": None, "description": title, **PER_CM}
                file.write(pixels, tile=(128, 128), compression="zlib", **tags)
        return folder / name

    return write


def frames(pixels, side=256):
    padded = np.pad(
        pixels, [(0, -len(pixels) % side), (0, -pixels.shape[1] % side), (0, 0)], "edge"
    )
    rows = np.vsplit(padded, len(padded) // side)
    return [tile.copy() for row in rows for tile in np.hsplit(row, row.shape[1] // side)]


jpeg = partial(imagecodecs.jpeg8_encode, level=95)
j2k = partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True, mct=False)
instance = partial(write_instance, Rows=256, Columns=256)


def ycbcr(tile):
    return np.array(Image.fromarray(tile).convert("YCbCr"))


def unmarked_rgb_jpeg(tile):
    """As Aperio's scanners write it, with nothing in the stream to say that it is not YCbCr."""
    data = jpeg(tile, colorspace="ycbcr", outcolorspace="ycbcr", subsampling="444")
    return data[:2] + data[data.index(b"\xff\xdb") :]


def dicom(encode, syntax=JPEGBaseline8Bit, colours="YBR_FULL_422", planes=(RGB,), **tags):
    def write(folder):
        encoded = [encode(tile) for plane in planes for tile in frames(plane)]
        own = {"syntax": syntax, "PhotometricInterpretation": colours, **tags}
        return instance(folder / "a.dcm", SIZE, encoded, **own)

    return write


def plane_files(folder):
    for number, plane in enumerate([SOFT, RGB, SOFT]):
        instance(folder / f"{number}.dcm", SIZE, list(map(jpeg, frames(plane))))
    return folder / "0.dcm"


def concatenation(folder):
    encoded = list(map(jpeg, frames(RGB)))
    instance(folder / "a.dcm", SIZE, encoded[1:], ConcatenationFrameOffsetNumber=1)
    return instance(folder / "b.dcm", SIZE, encoded[:1], ConcatenationFrameOffsetNumber=0)


def sparse_dicom(folder):
    """Its frames are out of order, each at its own height, and one with no tissue is left out."""
    places = [
        dataset(
            ColumnPositionInTotalImagePixelMatrix=1 + number % 2 * 256,
            RowPositionInTotalImagePixelMatrix=1 + number // 2 * 256,
            ZOffsetInSlideCoordinateSystem=number,
        )
        for number in (2, 1, 0)
    ]
    return instance(
        folder / "a.dcm",
        SIZE,
        list(map(jpeg, frames(RGB)[2::-1])),
        DimensionOrganizationType="TILED_SPARSE",
        PerFrameFunctionalGroupsSequence=[dataset(PlanePositionSlideSequence=[p]) for p in places],
    )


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
    "OME, focus stack": ome(np.stack([SOFT, SOFT, SOFT, RGB]), "ZYXS"),
    "OME, 12 bits in 16": ome(RGB.astype(np.uint16) << 4, bits=12),
    "OME, 10-bit planes": ome(PLANES.astype(np.uint16) << 2, "CYX", list("RGB"), bits=10),
    "12 bits by MaxSampleValue": tiff(
        RGB.astype(np.uint16) << 4, extratags=[(281, "H", 3, [4095] * 3)], byteorder=">", **PER_CM
    ),
    "Motic": tiff(description="Motic V1.0.0|AppMag = 10|MPP = 1.000000", metadata=None),
    "larger overview": scans(("10x", RGB, 1), ("Image 2", WIDE, 2.8)),
    "label and macro": scans(("a - label", WIDE, 1), ("a - 10x", RGB, 1), ("macro image", RGB, 1)),
    "levels as images": scans(("a", RGB, 1), ("b", RGB[::2, ::2], 2), ("c", RGB[::4, ::4], None)),
    "DICOM, native": dicom(bytes, ExplicitVRLittleEndian, "RGB"),
    "DICOM, planar": dicom(
        lambda tile: bytes(np.moveaxis(tile, -1, 0)),
        ImplicitVRLittleEndian,
        "RGB",
        PlanarConfiguration=1,
    ),
    "DICOM, 12 bits": dicom(
        lambda tile: (tile.astype("<u2") << 4).tobytes(),
        ExplicitVRLittleEndian,
        "RGB",
        BitsAllocated=16,
        BitsStored=12,
    ),
    "DICOM, JPEG 2000": dicom(partial(j2k, mct=True), JPEG2000Lossless, "YBR_RCT"),
    "DICOM, JPEG-LS": dicom(imagecodecs.jpegls_encode, JPEGLSLossless, "RGB"),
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
    "RGB in JPEG": tiff(compression="jpeg", compressionargs={"outcolorspace": "rgb"}, **PER_CM),
    "DICOM, YCbCr called RGB": dicom(jpeg, colours="RGB"),
    "DICOM, RGB with no marker": dicom(unmarked_rgb_jpeg, colours="RGB", has_bot=False),
    "DICOM, YCbCr in JPEG 2000": dicom(lambda tile: j2k(ycbcr(tile)), JPEG2000, "YBR_ICT"),
    "DICOM, focus stack": dicom(jpeg, planes=[SOFT, SOFT, RGB], TotalPixelMatrixFocalPlanes=3),
    "DICOM, a file for each plane": plane_files,
    "DICOM, concatenated": concatenation,
    "DICOM, sparse": sparse_dicom,
    "DICOM": lambda folder: write_dicom(folder, (448, 320), PIECES) / "1-96.dcm",
}


@pytest.mark.parametrize("kind", LOSSLESS | LOSSY)
def test_every_container_gives_the_same_pixels_and_tiles(kind, score, tmp_path):
    path = (LOSSLESS | LOSSY)[kind](tmp_path)
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx((1, 1), rel=1e-4)
        assert "OME" not in kind or slide.downsamples[:2] == [1, 2]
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
        assert slide.downsamples[:3] == [1, 2, 4]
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


@pytest.mark.parametrize("size", [math.nan, math.inf, 0, -1])
def test_a_resolution_that_is_no_length_counts_as_none(size, tmp_path):
    with open_slide(ome(size=size)(tmp_path), default_mpp=0.5) as slide:
        assert (slide.mpp, slide.bounds) == ((0.5, 0.5), (0, 0, *SIZE))


def test_a_slide_that_is_moved_while_open_is_an_input_error(tmp_path):
    with open_slide(path := ome()(tmp_path)) as slide:
        path.unlink()
        for use in (lambda: slide.fingerprint, lambda: slide.gaps(np.array([[0, 0, 9, 9]]).T)):
            with pytest.raises(InputError, match="cannot be read: No such file"):
                use()


def test_few_bits_of_no_recorded_depth_are_refused(tmp_path):
    with pytest.raises(InputError, match="cannot be read: its 16-bit samples use 14 bits or fewer"):
        open_slide(ome(RGB.astype(np.uint16) << 4)(tmp_path))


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


def two_dicom_regions(folder):
    for number, pixels in enumerate([RGB[:290], RGB[:200, :300]]):
        corner = dataset(
            XOffsetInSlideCoordinateSystem=20, YOffsetInSlideCoordinateSystem=9 * number
        )
        encoded, size = list(map(jpeg, frames(pixels))), pixels.shape[1::-1]
        instance(folder / f"{number}.dcm", size, encoded, TotalPixelMatrixOriginSequence=[corner])
    return folder / "1.dcm"


@pytest.mark.parametrize(
    ("write", "zoom"),
    [
        (scans(("1", RGB[:290], 1), ("overview", WIDE, 3), ("2", RGB[:200, :300], 1.000002)), 1),
        (
            scans(("1", RGB[:290], 1), ("label", WIDE, 1), ("2", RGB[:200, :300], 1), name="a.tif"),
            1,
        ),
        (scans(("1", RGB[:290].repeat(2, 0).repeat(2, 1), 0.5), ("2", RGB[:200, :300], 1)), 2),
        (two_dicom_regions, 1),
    ],
)
def test_every_scanned_region_has_its_own_whole_tiles(write, zoom, score, tmp_path):
    path = write(tmp_path)
    with open_slide(path) as slide:
        _, top, *size = slide.regions[1]
        tile = slide.read_tile(Box(96 * zoom, top + 48 * zoom, 48 * zoom, 48 * zoom), 48)
    assert size == [300 * zoom, 200 * zoom]
    assert np.abs(tile - RGB[48:96, 96:144].astype(int)).mean() <= 4
    second = [(x, y) for y in (48, 96, 144, 152) for x in (96, 144, 192, 240, 252)]
    expected = [(x * zoom, y * zoom) for x, y in CORNERS]
    assert list(table(score(path))) == expected + [(x * zoom, top + y * zoom) for x, y in second]


def test_a_sparse_tiff_has_openslides_origin(score, tmp_path):
    pieces = {(1024 + 96, 512 + 48): tissue(4, 6)}
    path = write_pyramid(tmp_path / "a.tif", (3000, 2000), pieces, sparse=True)
    with open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        assert list(slide.bounds) == [
            int(reference.properties[f"openslide.bounds-{name}"]) for name in Box._fields
        ]
    assert list(table(folder := score(path))) == CORNERS
    assert "missing" not in read_json(folder / "summary.json")["causes"]


@pytest.mark.parametrize("suffix", [".vsi", ".iSyntax"])
def test_a_format_that_cannot_be_read_names_a_converter(suffix, tmp_path):
    (path := tmp_path / f"a{suffix}").write_bytes(bytes(512))
    with pytest.raises(
        InputError, match=r"cannot read\. Convert it to OME-TIFF with .*raw2ometiff"
    ):
        open_slide(path)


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
    path = write(tmp_path / "a.svs", (960, 320), PIECES, iccprofile=swapped_profile())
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


@pytest.mark.parametrize(("mpp", "scale"), [(0.2525, 4), (0.263, 2), (0.499, 2), (0.35, 2)])
@pytest.mark.parametrize("write", [write_aperio, write_dicom, partial(write_pyramid, jpeg=True)])
def test_the_quick_path_gives_the_careful_paths_pixels(write, mpp, scale, tmp_path):
    size = round(288 / mpp), round(192 / mpp)
    scan = np.asarray(Image.fromarray(SOFT[48:240, 96:384]).resize(size, Image.Resampling.LANCZOS))
    written = write(tmp_path / "a", size, {(0, 0): scan}, mpp=mpp, downsamples=(1, 4))
    path = written / "1-99.dcm" if written.is_dir() else written
    with open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        grid = Grid.over(slide, 48, 0.97)
        numbers = grid.reading_order(np.arange(math.prod(grid.shape)))
        together = grid.read(numbers)
        alone = [slide.read_tile(grid.box(number), 48) for number in numbers]
        careful = np.array([careful_tile(reference, grid.box(n), 48) for n in numbers], int)
        assert slide.downsamples[grid.level] == scale
    assert (together == alone).all()  # Scoring reads the first way, and training the second.
    assert np.abs(together - careful).mean() <= 3
    assert np.abs((together - careful).mean(axis=(0, 1, 2))).max() <= 1


@pytest.mark.parametrize(("compression", "colours"), [(33003, ycbcr), (33005, np.asarray)])
@pytest.mark.parametrize("is_whole", [True, False])  # OpenSlide reads only the whole one.
def test_aperio_in_jpeg_2000_has_its_colours(compression, colours, is_whole, tmp_path):
    tiles = [j2k(colours(tile)) for tile in frames(RGB)]
    tags = {"description": "Aperio Image Library|MPP = 1", "metadata": None, "photometric": "rgb"}
    tags |= {"shape": RGB.shape, "dtype": np.uint8, "tile": (256, 256), "compression": compression}
    tifffile.imwrite(tmp_path / "a.svs", iter([*tiles[:3], tiles[3] * is_whole]), **tags)
    with open_slide(tmp_path / "a.svs") as slide:
        assert np.abs(slide.read(Box(0, 0, 448, 256), 0) - RGB[:256].astype(int)).mean() <= 2
        assert find_tissue(Grid.over(slide, 48, 1)).missing.any() != is_whole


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


@pytest.mark.parametrize(
    ("name", "tiles"),
    [
        ("second_region", 42),
        ("large_overview", 30),
        ("motic_mpp", 30),
        ("dicom_j2k_colours", 30),
        ("dicom_jpeg_colours", 30),
        ("dicom_focus_stack", 30),
        ("few_bits", 6),
    ],
)
def test_the_labs_slides_give_their_tiles_in_true_colours(name, tiles, real_data):
    [path] = filter(Path.is_file, (real_data / "lab_files" / name).rglob("*"))
    rows = list(open_patches([path], mpp=0.97, tile_size=96))
    red, green, blue = np.mean([row.image.read() for row in rows], axis=(0, 1, 2))
    assert len(rows) == tiles
    assert 80 < green < min(red, blue) < green + 70


@pytest.mark.parametrize(
    "kind", ["OME, JPEG", "Aperio", "strips", "DICOM, sparse", "DICOM, planar"]
)
def test_a_damaged_file_gives_tiles_or_an_input_error(kind, tmp_path):
    path = (LOSSLESS | LOSSY)[kind](tmp_path)
    sound, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for turn in range(40):
        data = np.frombuffer(sound, np.uint8).copy()
        data[rng.integers(0, 900, 3)] = rng.integers(0, 256, 3)  # The header is there.
        path.write_bytes(data.tobytes() if turn % 4 else sound[: rng.integers(len(sound) - 999)])
        try:
            with open_slide(path, mpp=1) as slide:
                mask = find_tissue(Grid.over(slide, 48, 1))
                list(mask.tiles(np.flatnonzero(mask.stained)))
        except InputError as error:
            refused += str(error).startswith(str(path))
    assert refused >= 10
