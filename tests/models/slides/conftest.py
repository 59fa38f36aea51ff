import pytest

import pcir
from tests.models.slides.pyramids import tissue, write_pyramid


@pytest.fixture(scope="session")
def scorer(toy_bundle):
    return pcir.load(toy_bundle, threads=1)


@pytest.fixture
def make_slide(tmp_path):
    """4×6 tiles of tissue at (96, 48), on 400×300 pixels of 1 µm."""

    def make(name="slide.tiff", *, seed=0, **options):
        pieces = {(96, 48): tissue(4, 6, seed=seed)}
        return write_pyramid(tmp_path / name, (400, 300), pieces, **options)

    return make
