import io

import numpy as np
import pytest
from PIL import Image

import pcir
from pcir.bundle import NEIGHBOURS, write_bundle
from pcir.bundle.neighbours import pack_neighbours
from pcir.data import open_data
from tests.toy import SIDE


@pytest.fixture(scope="module")
def kept(synthetic_manifest):
    return [row for row in open_data(synthetic_manifest) if not row.label][::10]


@pytest.fixture(scope="module")
def model(scorer, kept, tmp_path_factory):
    bundle = scorer.bundle
    packed = pack_neighbours(kept, SIDE, lambda pixels: scorer.runtime.run(pixels).embedding)
    contents = bundle.contents() | {NEIGHBOURS: packed}
    folder = tmp_path_factory.mktemp("kept") / "model"
    return write_bundle(folder, bundle.metadata, bundle.calibration, contents).path


def test_a_training_patch_is_its_own_nearest_neighbour(model, kept):
    noise = np.random.default_rng(0).integers(0, 200, (SIDE, SIDE, 3), np.uint8)
    same, flagged, junk = explanations = pcir.explain(model, [kept[-1].image, noise, b"junk"])
    first, second, third = same.neighbours
    assert (first.site, first.distance) == ("synthetic-b", pytest.approx(0, abs=1e-5))
    assert first.distance < second.distance <= third.distance < flagged.neighbours[0].distance
    shown = np.array(Image.open(io.BytesIO(first.jpeg)), int)
    assert np.abs(shown - np.array(same.patch)).mean() < 10
    assert flagged.heat is not None
    assert (junk.result.status, junk.neighbours) == ("rejected", [])
    assert explanations._repr_html_().count("Nearest normal") == 6


def test_the_card_and_the_report_show_that_pixels_are_kept(model, toy_bundle, frame, tmp_path):
    assert "holds pictures of normal training patches" in pcir.inspect(model).card
    assert "holds pictures" not in pcir.inspect(toy_bundle).card
    with pytest.raises(pcir.InputError, match="--keep-patches"):
        pcir.explain(toy_bundle, frame)
    pcir.evaluate(model, frame[:3], report=tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text().count('alt="Nearest normal') >= 6
