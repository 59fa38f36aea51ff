import errno
import io
import os
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from pcir.errors import ImageError
from pcir.imaging.decode import ReadFailure, image_size, read_image, resize
from pcir.imaging.formats import ImageTooLarge

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)
GREY = RGB[..., 0]
GREY_AS_RGB = np.dstack([GREY] * 3)
FORMATS = ["PNG", "JPEG", "TIFF", "WEBP", "BMP"]


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


def tiff(pixels, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, **options)
    return buffer.getvalue()


def planes(pixels, **options):
    return tiff(pixels.transpose(2, 0, 1), planarconfig="separate", **options)


def with_orientation(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def assert_reads_as(source, expected, within=0):
    pixels = read_image(source, max_side=8192)
    assert (pixels.dtype, pixels.shape) == (np.uint8, expected.shape)
    assert np.abs(pixels.astype(np.int16) - expected).max() <= within


def over_white(samples):
    """Grey or colour samples of 8 or 16 bits, perhaps with alpha, as RGB."""
    samples = np.atleast_3d(samples) / np.iinfo(samples.dtype).max
    if samples.shape[2] in (2, 4):
        samples = samples[..., :-1] * samples[..., -1:] + 1 - samples[..., -1:]
    return np.broadcast_to(np.rint(samples * 255), (*samples.shape[:2], 3))


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    path = tmp_path / "a PNG by another name.jpg"
    path.write_bytes(encode(RGB))
    stored = io.BytesIO(encode(RGB))
    for source in (path, str(path), encode(RGB), Image.fromarray(RGB), RGB, stored):
        assert_reads_as(source, RGB)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "BMP"])
def test_lossless_formats_are_exact_and_writable(kind):
    assert_reads_as(encode(RGB, kind, lossless=True), RGB)
    assert read_image(encode(RGB, kind)).flags.writeable


def test_jpeg_agrees_with_another_decoder():
    assert_reads_as(encode(RGB, "JPEG"), imagecodecs.jpeg8_decode(encode(RGB, "JPEG")), within=2)


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": 0},
        {"subsampling": 1, "optimize": True},
        {"subsampling": 2, "restart_marker_blocks": 1},
        {"progressive": True},
        {"keep_rgb": True},
    ],
    ids=str,
)
def test_a_jpeg_reads_alike_with_and_without_metadata(options):
    plain, commented = (encode(RGB, "JPEG", comment=text, **options) for text in ("", "A note"))
    expected = np.array(Image.open(io.BytesIO(plain)))
    assert image_size(plain) == image_size(commented) == (20, 12)
    assert_reads_as(plain, expected)
    assert_reads_as(commented, expected)
    with pytest.raises(ImageError, match="truncated"):
        read_image(plain[:-40])


def test_an_image_whose_maximum_is_1_is_near_black():
    assert_reads_as(encode(RGB % 2), RGB % 2)
    assert_reads_as(RGB % 2, RGB % 2)


@pytest.mark.parametrize("source", [GREY, GREY[..., None], encode(GREY)], ids=["2d", "3d", "png"])
def test_grey_fills_three_channels(source):
    assert_reads_as(source, GREY_AS_RGB)


@pytest.mark.parametrize("write", [imagecodecs.png_encode, tiff, lambda a: tiff(a, byteorder=">")])
@pytest.mark.parametrize(("pixels", "expected"), [(RGB, RGB), (GREY, GREY_AS_RGB)])
def test_16_bits_read_as_their_8_bit_twin(write, pixels, expected):
    assert_reads_as(write(pixels.astype(np.uint16) * 257), expected)


def ome(bits):
    return {"ome": True, "metadata": {"SignificantBits": bits}}


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize(("pixels", "expected"), [(RGB, RGB), (GREY, GREY_AS_RGB)])
def test_few_bits_in_16_are_scaled_by_the_recorded_depth_or_refused(bits, pixels, expected):
    samples = pixels.astype(np.uint16) << (bits - 8)
    assert_reads_as(tiff(samples, compression="zlib", **ome(bits)), expected)
    assert_reads_as(tiff(samples, extratags=[(281, "H", 1, 2**bits - 1)]), expected)
    assert_reads_as(tiff(pixels.astype(np.uint16) * 257, **ome(bits)), expected)
    for unrecorded in (tiff(samples), tiff(samples, **ome(16)), imagecodecs.png_encode(samples)):
        with pytest.raises(ImageError, match=r"14 bits or fewer.*SignificantBits"):
            read_image(unrecorded)


def test_16_bit_grey_in_which_zero_is_white():
    assert_reads_as(tiff(GREY.astype(np.uint16) * 257, photometric="miniswhite"), 255 - GREY_AS_RGB)


def test_colour_planes_are_interleaved():
    assert_reads_as(planes(RGB, photometric="rgb"), RGB)
    assert_reads_as(planes(RGB.astype(np.uint16) << 8, photometric="rgb", compression="zlib"), RGB)
    few_bits = RGB.astype(np.uint16) << 4
    assert_reads_as(planes(few_bits, photometric="rgb", compression="zlib", **ome(12)), RGB)


def test_premultiplied_alpha_is_laid_over_white():
    assert_reads_as(Image.new("La", (1, 1), (40, 100)), np.full((1, 1, 3), 195), within=1)


def test_alpha_is_laid_over_white():
    rgba = np.dstack([RGB, np.linspace(0, 255, GREY.size).astype(np.uint8).reshape(GREY.shape)])
    for source in (rgba, encode(rgba), encode(rgba, "TIFF"), encode(rgba, "WEBP", lossless=True)):
        assert_reads_as(source, over_white(rgba), within=1)


def test_alpha_in_a_palette_is_laid_over_white():
    image = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    image.putpalette([0, 0, 0, 0, 0, 0, 200, 10, 90])
    expected = np.array([[[255] * 3, [127] * 3, [200, 10, 90]]])
    assert_reads_as(encode(image, transparency=bytes([0, 128, 255])), expected)


@pytest.mark.parametrize(("kind", "within"), [("TIFF", 0), ("JPEG", 4)])
@pytest.mark.parametrize("profile", [None, "sRGB"])
def test_cmyk_reads_as_its_rgb_twin(kind, within, profile):
    ink = Image.frombytes("CMYK", (20, 12), np.dstack([255 - RGB, GREY * 0]).tobytes())
    options = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {}
    if profile:
        options["icc_profile"] = ImageCms.ImageCmsProfile(ImageCms.createProfile(profile)).tobytes()
    assert_reads_as(encode(ink, kind, **options), RGB, within)


def test_cmyk_is_converted_through_its_profile():
    # A press that prints black with every ink, and otherwise L* = 50, which is 119 in sRGB.
    identity = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    corners = bytes([128, 128, 128] * 15 + [0, 128, 128])
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    ink = Image.new("CMYK", (4, 4), (200, 0, 0, 0))
    assert_reads_as(encode(ink, "TIFF", icc_profile=profile), np.full((4, 4, 3), 119), within=1)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, RGB[:, ::-1]), (3, RGB[::-1, ::-1]), (6, np.rot90(RGB)), (8, np.rot90(RGB, -1))],
)
def test_orientation_is_applied_once(kind, orientation, stored):
    data = encode(stored.copy(), kind, exif=with_orientation(orientation), lossless=True)
    assert_reads_as(data, RGB)
    assert_reads_as(Image.open(io.BytesIO(data)), RGB)


def test_orientation_of_16_bit_grey():
    stored = np.rot90(GREY).astype(np.uint16) * 257
    assert_reads_as(encode(stored, exif=with_orientation(6)), GREY_AS_RGB)


def test_damaged_exif_costs_nothing_and_warns_of_nothing(tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(encode(RGB, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0short"))
    # pytest resets the warning filters, so only a fresh process shows what a user would see.
    code = "import sys, pcir.imaging.decode as d; print(d.read_image(sys.argv[1]).shape)"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(12, 20, 3)\n", "")


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_a_2_mb_profile_opens_and_changes_nothing(kind):
    data = encode(RGB, kind, icc_profile=b"scanner " * 2**18)
    assert_reads_as(data, read_image(encode(RGB, kind)))


def test_a_tiff_with_a_preview_gives_its_first_page():
    preview = Image.new("RGB", (5, 3))
    assert_reads_as(encode(RGB, "TIFF", save_all=True, append_images=[preview]), RGB)


def test_a_tiff_with_a_thumbnail_first_gives_its_full_page():
    full = Image.fromarray(RGB)
    assert_reads_as(encode(full.resize((5, 3)), "TIFF", save_all=True, append_images=[full]), RGB)


@pytest.mark.parametrize("bigtiff", [False, True])
def test_a_thumbnail_does_not_stand_in_for_a_picture_out_of_reach(bigtiff):
    def tiff(first, *others, **options):
        with tifffile.TiffWriter(file := io.BytesIO(), bigtiff=bigtiff) as writer:
            writer.write(first, photometric="rgb", **options)
            for page in others:
                writer.write(page, photometric="rgb")
        return file.getvalue()

    assert_reads_as(tiff(RGB, RGB[::2, ::2], subifds=1), RGB)
    with pytest.raises(ImageError, match="only a preview"):
        read_image(tiff(RGB[::2, ::2], RGB, subifds=1))
    with pytest.raises(ImageError, match="only a preview"):
        read_image(tiff(RGB[::4, ::4], RGB, RGB[::2, ::2], subifds=2))
    with pytest.raises(ImageError, match="unsupported kind"):
        read_image(tiff(RGB[::4, ::4], RGB[::2, ::2], RGB.astype(np.float16)))


@pytest.mark.parametrize("no_jp2", [False, True])
def test_jpeg_2000(no_jp2):
    assert_reads_as(encode(RGB, "JPEG2000", no_jp2=no_jp2), RGB)
    assert_reads_as(encode(RGB, "JPEG2000", no_jp2=no_jp2, precinct_size=(64, 64)), RGB)


@pytest.mark.parametrize("subsampling", ["444", "422", "420", "440", "411"])
@pytest.mark.parametrize("size", [(96, 96), (97, 50), (5, 3)], ids=str)
def test_both_jpeg_decoders_give_the_same_pixels(subsampling, size):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    jpeg = imagecodecs.jpeg8_encode(noise, 85, subsampling=subsampling)
    assert_reads_as(jpeg, np.array(Image.open(io.BytesIO(jpeg))))


def test_a_jpeg_with_stray_bytes_or_a_preview_is_read():
    jpeg, expected = encode(RGB, "JPEG"), read_image(encode(RGB, "JPEG"))
    assert_reads_as(jpeg.replace(b"\xff\xda", b"stray\xff\xda", 1), expected)
    previewed = encode(RGB, "MPO", save_all=True, append_images=[Image.fromarray(RGB)])
    assert_reads_as(previewed, expected)


def test_a_named_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(ImageError, match="pipe"):
        read_image(tmp_path / "a.png")


def test_a_failing_disk_is_no_fault_of_the_image():
    class Unmounted:
        def read(self):
            raise OSError(errno.ESTALE, "Stale file handle")

    with pytest.raises(ReadFailure, match="Stale file handle"):
        read_image(Unmounted())


def pyramid():
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        for side in (640, 320):
            writer.write(np.zeros((side, side, 3), np.uint8), tile=(64, 64), compression="zlib")
    return buffer.getvalue()


def many_scans():
    jpeg = encode(RGB, "JPEG", progressive=True)
    return jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 2000 + jpeg[-2:]


def many_chunks():
    png = encode(RGB)
    return png[:33] + (bytes(4) + b"IDAT" + zlib.crc32(b"IDAT").to_bytes(4)) * 60_000 + png[33:]


def many_profiles():
    png = encode(RGB, icc_profile=b"scanner")
    return png[:33] + png[33 : png.index(b"IDAT") - 4] * 40 + png[33:]


def many_markers():
    jpeg = encode(RGB, "JPEG", exif=with_orientation(6))
    return jpeg[:2] + b"\xff\xfe\0\2" * 100_000 + jpeg[2:]


def several_frames(kind):
    return encode(RGB, kind, save_all=True, append_images=[Image.fromarray(255 - RGB)])


def tiny_precincts():
    data = bytearray(encode(Image.new("L", (600, 600)), "JPEG2000", precinct_size=(64, 64)))
    last = (start := data.index(b"\xff\x52")) + 1 + data[start + 3]
    data[last] = 0x11  # 2×2 pixels at full resolution.
    return bytes(data)


REFUSED = {
    "empty": (b"", "the file is empty"),
    "text": (b"path,label\n", "not a PNG, JPEG, TIFF, WebP, BMP or"),
    "gif": (encode(RGB, "GIF"), "not a PNG, JPEG, TIFF, WebP, BMP or"),
    "float array": (RGB / 255, "float64.*Give uint8"),
    "uint16 array": (RGB.astype(np.uint16), "uint16.*Give uint8"),
    "float tiff": (tiff(GREY.astype(np.float32)), "floating-point"),
    "uint32 tiff": (tiff(GREY.astype(np.uint32)), "32-bit integers"),
    "int8 tiff": (tiff(GREY.astype(np.int8)), "signed"),
    "grey planes": (planes(RGB, photometric="minisblack", compression="zlib"), "grey planes"),
    "raw 16-bit planes": (planes(RGB.astype(np.uint16), photometric="rgb"), "16-bit planes"),
    "five channels": (np.zeros((12, 20, 5), np.uint8), r"shape \(12, 20, 5\)"),
    "batch": (RGB[None], r"shape \(1, 12, 20, 3\)"),
    "no pixels": (RGB[:0], "empty: 20×0"),
    "list": (RGB.tolist(), "a list is not an image"),
    "pyramid": (pyramid(), "tiled slide.*pcir slide"),
    "dicom": (bytes(128) + b"DICM" + bytes(9), "DICOM.*pcir slide"),
    "many scans": (many_scans(), "over 100 scans"),
    "many chunks": (many_chunks(), "more markers, chunks"),
    "many profiles": (many_profiles(), "over 32 profiles"),
    "wrong checksum": (encode(RGB)[:-16] + bytes(4) + encode(RGB)[-12:], "damaged"),
    "many markers": (many_markers(), "more markers"),
    "many tiles": (encode(Image.new("L", (160, 160)), "JPEG2000", tile_size=(4, 4)), "1,024 tiles"),
    "many precincts": (tiny_precincts(), "65,536 precincts"),
    "many blocks": (
        encode(Image.new("L", (1100, 1100)), "JPEG2000", codeblock_size=(4, 4)),
        "blocks",
    ),
    "missing": ("no/such.png", "no such file"),
    "folder": (".", "a folder"),
    "impossible name": ("a\0.png", "no such file"),
    **{f"{k} frames": (several_frames(k), "several pages") for k in ["TIFF", "PNG", "WEBP"]},
    **{f"cut {kind}": (encode(RGB, kind)[:-30], "truncated") for kind in FORMATS},
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_give_the_cause(case):
    source, cause = REFUSED[case]
    with pytest.raises(ImageError, match=cause):
        read_image(source)


@pytest.mark.parametrize("kind", FORMATS)
def test_size_limit(kind):
    data = encode(RGB, kind)
    assert image_size(data) == (20, 12)
    assert read_image(data, max_side=20).shape == RGB.shape
    for source in (data, RGB, Image.fromarray(RGB)):
        with pytest.raises(ImageTooLarge, match="20×12 pixels, over the limit of 19"):
            read_image(source, max_side=19)


def test_size_comes_from_the_header_alone():
    chunk = b"IHDR" + struct.pack(">II5B", 100_000, 70_000, 8, 2, 0, 0, 0)
    png = encode(RGB)[:12] + chunk + zlib.crc32(chunk).to_bytes(4)
    bmp = encode(RGB, "BMP")[:18] + struct.pack("<II", 100_000, 70_000) + encode(RGB, "BMP")[26:]
    assert image_size(png) == (100_000, 70_000)
    for data in (png, bmp):
        with pytest.raises(ImageTooLarge):
            read_image(data)


def test_resize_averages_rather_than_samples():
    stripes = np.zeros((64, 128, 3), np.uint8)
    stripes[:, ::4] = 200
    assert resize(stripes, 16).shape == (16, 16, 3)
    assert np.all(resize(stripes, 16)[:, 1:-1] == 50)
    square = stripes[:, :64]
    assert resize(square, 64) is square


def test_threads_do_not_disturb_each_other():
    files = [encode(RGB + np.uint8(shift), kind) for shift in range(8) for kind in FORMATS]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(read_image, files)), [read_image(f) for f in files])


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", FORMATS)
@given(st.lists(st.tuples(st.integers(0, 250), st.integers(0, 255)), max_size=4), st.integers(0, 9))
def test_damaged_bytes_give_pixels_or_an_image_error(kind, edits, cut):
    data = bytearray(encode(RGB, kind, exif=with_orientation(6)))
    for position, value in edits:
        data[position % len(data)] = value
    try:
        pixels = read_image(bytes(data[: len(data) - cut**3]), max_side=256)
    except ImageError:
        return
    assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, (3,))
    assert sorted(image_size(bytes(data))) == sorted(pixels.shape[:2])


def test_pngsuite_agrees_with_libpng_or_is_refused(real_data):
    files = sorted((real_data / "formats/pngsuite").glob("*.png"))
    assert len(files) > 170
    for file in files:
        if file.name.startswith("x"):
            with pytest.raises(ImageError, match=r"damaged|not a PNG"):
                read_image(file)
        else:
            assert_reads_as(file, over_white(imagecodecs.png_decode(file.read_bytes())), within=1)


def test_libtiff_samples_agree_with_other_decoders_or_are_refused(real_data):
    files = sorted((real_data / "formats/libtiff").glob("*.tiff"))
    assert len(files) == 15
    refused = {
        "logluv-3c-16b.tiff": "unsupported kind",
        "minisblack-2c-8b-alpha.tiff": "separate grey planes",
    }
    for file in files:
        if file.name in refused:
            with pytest.raises(ImageError, match=refused[file.name]):
                read_image(file)
        else:
            assert_reads_as(file, *decode_tiff(file))


def decode_tiff(file):
    """What the file shows, and how closely another decoder should agree."""
    with tifffile.TiffFile(file) as opened:
        page = opened.pages.first
        if "jpeg" in file.name or "jpg" in file.name:
            return imagecodecs.tiff_decode(file.read_bytes(), asrgb=True)[..., :3], 2
        samples = page.asarray()
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return over_white(page.colormap.T[samples.astype(int)]), 1
        if samples.dtype == bool:
            white = samples ^ (page.photometric == tifffile.PHOTOMETRIC.MINISWHITE)
            return np.dstack([white * np.uint8(255)] * 3), 0
        return over_white(samples), 1


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1)])
def test_photographs_come_out_upright(real_data, orientation, turns):
    file = real_data / f"formats/exif/Landscape_{orientation}.jpg"
    assert_reads_as(file, np.rot90(imagecodecs.jpeg8_decode(file.read_bytes()), turns), within=2)
