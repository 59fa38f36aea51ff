"""Large images are resized strip by strip, to spare a worker's memory."""

import io

import numpy as np
import pytest
from PIL import Image

from pcir.imaging.decode import read_image, read_resized, resize


@pytest.mark.parametrize("mode", ["array", "RGB", "RGBA", "LA", "P", "CMYK"])
def test_strips_change_no_pixel(mode):
    noise = np.random.default_rng(0).integers(0, 256, (1301, 1003, 4), np.uint8)
    if mode == "array":
        source = noise[::-1, :, :3]
    else:
        image, file = Image.fromarray(noise).convert(mode), io.BytesIO()
        image.save(file, "TIFF" if mode == "CMYK" else "PNG", compress_level=0)
        source = file.getvalue()
    pixels, size = read_resized(source, 96)
    assert size == (1003, 1301)
    assert np.array_equal(pixels, resize(read_image(source), 96))
