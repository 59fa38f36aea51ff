import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pcir
from pcir.imaging.synthetic import synthetic_patch
from tests.toy import SIDE


@pytest.fixture(scope="module")
def scorer(toy_bundle):
    return pcir.load(toy_bundle, threads=1)


@pytest.fixture(scope="module")
def patches():
    rng = np.random.default_rng(1)
    return np.stack([synthetic_patch(rng, side=SIDE) for _ in range(40)])


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_every_kind_of_input_gets_the_same_score(scorer, patches, tmp_path):
    image = Image.fromarray(patches[0])
    image.save(tmp_path / "a.png")
    turned = Image.Exif()
    turned[0x0112] = 3
    twins = [
        tmp_path / "a.png",
        str(tmp_path / "a.png"),
        image,
        patches[0],
        encoded(image.convert("RGBA")),
        encoded(image.convert("CMYK"), "TIFF"),
        encoded(image.rotate(180), exif=turned),
    ]
    results = scorer.score(twins)
    assert [result.name for result in results] == ["a.png", "a.png", "2", "3", "4", "5", "6"]
    assert [result.score for result in results] == pytest.approx([results[0].score] * len(twins))


def test_a_bad_image_harms_no_neighbour(scorer, patches):
    alone = [scorer.score([patch])[0].score for patch in patches[:2]]
    first, bad, floats, last = scorer.score([patches[0], b"junk", patches[0] / 255, patches[1]])
    assert [first.score, last.score] == pytest.approx(alone)
    for result in (bad, floats):
        assert result.status == "rejected"
        assert result.score is result.p_value is result.is_anomaly is None
    assert "float64" in floats.message
    assert [result.status for result in scorer.score([b""])] == ["rejected"]
    assert scorer.score([]) == []


def test_glass_is_background_and_black_is_not(scorer):
    white, black = scorer.score([np.full((SIDE, SIDE, 3), level, np.uint8) for level in (255, 0)])
    assert (white.status, white.is_anomaly, black.status) == ("background", False, "ok")
    assert np.isfinite([white.score, black.score]).all()


def test_p_values_count_the_sites_own_scores_or_else_the_most_cautious_sites(scorer, patches):
    calibration = scorer.bundle.calibration
    highest = max(site.threshold(0.05) for site in calibration.sites.values())
    assert calibration.pooled.threshold(0.05) >= highest
    for site, known, scores in [
        (" Synthetic-A", True, calibration.sites["synthetic-a"].scores),
        ("elsewhere", False, calibration.pooled.scores),
    ]:
        for result in scorer.score(patches, site):
            assert result.p_value == (1 + (scores >= result.score).sum()) / (len(scores) + 1)
            assert result.is_anomaly == (result.p_value <= 0.05)
            assert (result.site, result.calibrated) == (site.strip().lower(), known)


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.1, 0.3])
def test_the_threshold_is_where_the_verdict_turns(scorer, rate):
    profile = scorer.bundle.calibration.pooled
    threshold = np.float32(profile.threshold(rate))
    at, above = profile.p_values(np.array([threshold, np.nextafter(threshold, np.inf)]))
    assert at > rate >= above


def test_a_rate_that_the_calibration_cannot_give_says_how_many_it_needs(toy_bundle):
    with pytest.raises(pcir.InputError, match="needs 999"):
        pcir.load(toy_bundle, false_alarm_rate=0.001)
    with pytest.raises(pcir.InputError, match="between 0 and 1"):
        pcir.load(toy_bundle, false_alarm_rate=5)


def test_the_description_has_the_rate_in_use(scorer, toy_bundle):
    lenient = pcir.load(toy_bundle, false_alarm_rate=0.2).describe()
    assert lenient["false_alarm_rate"] == 0.2
    assert lenient["threshold"] < scorer.describe()["threshold"]


def test_resizing_is_reported_and_maps_come_on_request(scorer):
    wide = np.zeros((200, 224, 3), np.uint8)
    assert scorer.score([wide])[0].message == "resized from 224×200"
    assert scorer.score([wide])[0].heatmap is None
    assert np.shape(scorer.score([wide], heatmap=True)[0].heatmap) == (3, 3)


def test_one_image_is_not_taken_for_a_sequence(scorer, patches):
    for image in ("a.png", b"bytes", patches[0]):
        with pytest.raises(pcir.InputError, match=r"score\(\[image\]\)"):
            scorer.score(image)


def test_a_site_too_small_for_the_rate_counts_as_not_calibrated(toy_bundle, patches, caplog):
    (result,) = pcir.load(toy_bundle, false_alarm_rate=0.004).score(patches[:1], "synthetic-a")
    assert not result.calibrated
    assert "synthetic-a has 192 calibration patches" in caplog.text


def test_a_data_frame_goes_in_and_comes_out(scorer, patches, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, patch in zip(paths[:2], patches, strict=False):
        Image.fromarray(patch).save(path)
    sites = ["Synthetic-A", "elsewhere", "elsewhere"]
    results = scorer.score(pd.DataFrame({"path": paths, "site": sites}))
    assert [r.p_value for r in results[:2]] == [
        r.p_value for r in scorer.score(patches[:2], sites[:2])
    ]
    frame = results.to_pandas()
    assert frame["calibrated"].tolist() == [True, False, False]
    assert (
        frame["score"].isna().tolist()
        == frame["is_anomaly"].isna().tolist()
        == [False, False, True]
    )
    assert pd.DataFrame(results)["status"].tolist() == ["ok", "ok", "rejected"]


def test_channels_may_come_first(scorer, patches):
    assert scorer.score(patches[:3].transpose(0, 3, 1, 2)) == scorer.score(patches[:3])


def test_a_notebook_shows_a_table_in_which_names_stay_text(scorer, patches):
    results = scorer.score(patches[:2], slide="<script>")
    assert isinstance(results, list)
    assert results._repr_html_().count("<td>&lt;script&gt;</td>") == 2


def test_a_strip_or_a_region_is_rejected(scorer):
    images = [np.zeros(shape, np.uint8) for shape in [(6, 96, 3), (2000, 2000, 3)]]
    assert [result.status for result in scorer.score(images)] == ["rejected"] * 2


def test_embeddings_keep_their_rows_when_an_image_is_bad(scorer, patches, caplog):
    embeddings = scorer.embed([patches[0], b"junk", *patches[1:]])
    assert np.isnan(embeddings[1]).all()
    assert "Image 1 has no embedding" in caplog.text
    assert embeddings[[0, 2]] == pytest.approx(scorer.runtime.run(patches[:2]).embedding)
    assert (embeddings.shape, scorer.embed([]).shape) == ((41, 16), (0, 16))
