import pytest

import pcir
from pcir.slides import score_slides
from tests.models.slides.outputs import SITE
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


@pytest.fixture
def score(scorer, tmp_path):
    """Score one slide and return its folder, or raise what made it fail."""

    def run(path, slide_mpp=None, mpp=1.0):
        options = {"site": SITE, "slide_mpp": slide_mpp, "model_mpp": mpp, "force": True}
        [entry] = score_slides(scorer, path, tmp_path / "out", **options).entries
        if entry.quality == "failed":
            raise pcir.InputError(entry.message)
        return tmp_path / "out" / entry.folder

    return run
