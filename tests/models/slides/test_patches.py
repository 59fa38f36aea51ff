import json
import pickle
from collections import Counter

import pytest
from PIL import Image

from pcir import InputError
from pcir.data import open_data
from pcir.slides import is_slides, open_patches, score_slides, tile, whole_slide_scores
from tests.models.slides.outlined import drawn, feature, rows_of
from tests.models.slides.outputs import SITE, read_json, table
from tests.models.slides.pyramids import tissue, write_pyramid

CLASSES = ["Tumor", "Normal", "Not flagged", "Flagged"]


@pytest.fixture
def annotated(make_slide, tmp_path):
    def make(features, label=""):
        make_slide()
        (tmp_path / "a.geojson").write_text(json.dumps(features))
        (tmp_path / "slides.csv").write_text(
            f"path,site,slide,patient,diagnosis,annotations\nslide.tiff,A,007,p1,{label},a.geojson"
        )
        return tmp_path / "slides.csv"

    return make


@pytest.mark.parametrize(
    ("features", "label", "expected"),
    [
        ([], "normal", "NNNNNN NNNNNN NNNNNN NNNNNN"),
        ([], "", "?????? ?????? ?????? ??????"),
        ([feature("Tumor", 0, 0, 2.3, 1.6)], "tumor", "TT.... TT.... ...... ......"),
        ([feature("Tumor", 1.2, 1.2, 0.2, 0.2)], "", "...... .T.... ...... ......"),
        (
            [feature("Normal", 0, 0, 4, 2), feature("Tumor", 0, 0, 1.2)],
            "1",
            "T.NN.. NNNN.. ...... ......",
        ),
        (
            [feature("Normal", 1, 1), feature("Tumor", 0, 0, 3, 3)],
            "",
            "TTT... TNT... TTT... ......",
        ),
        (
            [feature("Region*", 0, 0, 3, 2), feature("Ignore*", 1, 0)],
            "0",
            "N.N... NNN... ...... ......",
        ),
        ([feature(None, 0, 0, 6, 3)], "normal", "NNNNNN NNNNNN NNNNNN NNNNNN"),
        ([], "tumor", "?????? ?????? ?????? ??????"),
    ],
)
def test_annotations_label_limit_and_exclude(annotated, features, label, expected, tmp_path):
    manifest = annotated({"type": "FeatureCollection", "features": features}, label)
    rows = rows_of(manifest)
    assert drawn(rows) == expected
    assert {(row.site, row.slide, row.patient, row.mpp) for row in rows} == {("a", "007", "p1", 1)}
    tile(manifest, tmp_path / "tiles", mpp=1, tile_size=48)
    facts = [
        Counter((r.site, r.slide, r.patient, r.label, r.slide_label, r.mpp) for r in some)
        for some in (rows, open_data(tmp_path / "tiles"))
    ]
    assert facts[0] == facts[1]


def test_evaluation_gets_every_tile_and_the_diagnosis(annotated):
    rows = rows_of(annotated(feature("Tumor", 0, 0, 2)), whole=True)
    assert drawn(rows) == "TT???? ?????? ?????? ??????"
    assert {row.slide_label for row in rows} == {True}
    [row] = [row for row in rows if row.position == (3, 2)]
    assert (pickle.loads(pickle.dumps(row)).image.read() == tissue(4, 6)[48:96, 48:96]).all()


def test_regions_limit_scoring_and_no_class_is_refused(annotated, scorer, tmp_path):
    features = [feature("Region*", 0, 0, 3), feature("Ignore*", 1, 0), feature("Stroma", 0, 0)]
    [entry] = score_slides(scorer, annotated(features, "grade II"), tmp_path / "out").entries
    assert (entry.slide, entry.patient, entry.label) == ("007", "p1", "grade II")
    assert list(table(tmp_path / "out" / entry.folder)) == [(96, 48), (192, 48)]


def test_corrected_tiles_come_back_as_labels(annotated, make_slide, score):
    tiles = read_json(score(make_slide()) / "tiles.geojson")
    for one in tiles["features"]:
        one["properties"]["classification"]["name"] = "Not flagged"
        one["properties"]["measurements"]["is_anomaly"] = 0
    for at, name in enumerate(["Tumor", "Flagged", "Normal"]):
        tiles["features"][at]["properties"]["classification"]["name"] = name
    manifest = annotated(tiles, "tumor")
    assert drawn(rows_of(manifest)) == "TTN... ...... ...... ......"
    assert drawn(rows_of(manifest, normal="Not flagged")) == "TTNNNN NNNNNN NNNNNN NNNNNN"


def predicted(name, column, given, **measurements):
    """A tile as `pcir slide` wrote it with the class `given`, which is now `name`."""
    written = {"is_anomaly": int(given == "Flagged")}
    written |= {"is_artefact": 1} if given == "Artefact" else {}
    return feature(name, column, 0, objectType="tile", **{"measurements": written, **measurements})


@pytest.mark.parametrize(
    ("features", "label", "first_row"),
    [
        (
            [predicted("Flagged", 0, "Flagged"), predicted("Not flagged", 1, "Flagged")],
            "",
            "?N????",
        ),
        ([predicted("Flagged", 0, "Flagged")], "normal", "NNNNNN"),
        (
            [predicted("Artefact", 0, "Not flagged"), predicted("Artefact", 1, "Artefact")],
            "normal",
            ".NNNNN",
        ),
        (
            [predicted(name, c, "Not flagged", measurements={}) for c, name in enumerate(CLASSES)],
            "tumor",
            "TN....",
        ),
    ],
)
def test_a_review_neither_loses_a_change_nor_makes_a_verdict_normal(
    annotated, features, label, first_row
):
    assert drawn(rows_of(annotated(features, label))).split()[0] == first_row


@pytest.mark.parametrize(
    "geometry",
    [
        {"type": "Point", "coordinates": [100, 100]},
        {"type": "LineString", "coordinates": [[100, 100], [200, 100]]},
    ],
)
def test_a_tumour_marked_without_an_outline_makes_its_slide_anomalous(annotated, geometry):
    features = [feature("Tumor", 0, 0) | {"geometry": geometry}, feature("Normal", 5, 3)]
    rows = rows_of(annotated(features))
    assert (drawn(rows), rows[0].slide_label) == ("?????? ?????? ?????? ?????N", True)


def test_an_outline_that_crosses_itself_and_has_a_spike_labels_tiles(annotated):
    ring = [(96, 48), (288, 240), (288, 48), (380, 48), (288, 48), (96, 240), (96, 48)]
    outline = feature("Tumor", 0, 0) | {"geometry": {"type": "Polygon", "coordinates": [ring]}}
    assert drawn(rows_of(annotated(outline))) == "T..T.. TTTT.. TTTT.. T..T.."


def test_naming_a_normal_class_of_annotations_leaves_a_diagnosis_of_0_normal(annotated):
    rows = rows_of(annotated([feature("Stroma", 0, 0)], "0"), normal="Stroma")
    assert Counter(row.label for row in rows) == {False: 24}


@pytest.mark.parametrize(
    ("features", "label", "message"),
    [
        ([feature("Stroma", 0, 0)], "", 'a.geojson: class "Stroma" is neither.*--normal'),
        ([feature("Tumor", 0, 0)], "normal", "its slide is labelled normal"),
        ([feature("Tumor", 50, 0)], "", "1 of its 1 annotations outside the 400×300"),
        ([], "maybe", 'slides.csv line 2: label "maybe"'),
        ([feature("Ignore*", 0, 0, 6, 4)], "tumor", "no tiles to use"),
    ],
)
def test_what_would_mislabel_tiles_is_refused(annotated, features, label, message):
    with pytest.raises(InputError, match=message):
        rows_of(annotated(features, label))


def test_patches_stay_patches(synthetic_manifest, tmp_path):
    Image.fromarray(tissue(4, 4)).save(tmp_path / "patch.tif")
    Image.fromarray(tissue(1, 1)).save(tmp_path / "patch.png")
    (tmp_path / "stray.svs").touch()
    large = write_pyramid(tmp_path / ".large.tif", (1200, 1200), {(0, 0): tissue(4, 6)})
    tile(large, tmp_path / ".tiles", mpp=1, tile_size=1100)
    assert not is_slides(tmp_path / ".tiles", 48)
    assert not any(is_slides(data, 48) for data in (tmp_path, synthetic_manifest, "s3://a/b.csv"))
    assert rows_of(synthetic_manifest) == list(open_data(synthetic_manifest))


def test_tiles_cut_under_another_icc_policy_are_refused(make_slide, tmp_path):
    tile(make_slide(), tmp_path / "tiles", mpp=1, tile_size=48, icc="srgb")
    assert len(rows_of(tmp_path / "tiles", icc="srgb")) == 24
    with pytest.raises(InputError, match="cut with --icc srgb"):
        rows_of(tmp_path / "tiles")
    tile(make_slide(), tmp_path / "plain", mpp=1, tile_size=48)
    paths = [row.image for name in ("plain", "tiles") for row in open_data(tmp_path / name)]
    (tmp_path / "both.csv").write_text("\n".join(["path", *paths]))
    with pytest.raises(InputError, match="another --icc than the tiles before it"):
        rows_of(tmp_path / "both.csv")


def test_normal_slides_are_scored_whole_as_pcir_slide_scores_them(make_slide, scorer, tmp_path):
    make_slide("in/normal/a.tiff")
    make_slide("in/tumor/b.tiff", seed=1)
    rows = open_patches(tmp_path / "in", mpp=1, tile_size=48).at(SITE)
    [entry] = score_slides(scorer, tmp_path / "in/normal", tmp_path / "out", site=SITE).entries
    found = whole_slide_scores(scorer, rows)
    assert found[SITE].tolist() == pytest.approx([entry.slide_score])


def test_evaluation_gets_the_lesions_and_slides_that_would_not_be_judged(annotated, tmp_path):
    manifest = annotated(feature("Tumor", -1, 0, 3))
    pixels = tissue(4, 6).copy()
    pixels[:48, :48] = (20, 60, 200)
    write_pyramid(tmp_path / "slide.tiff", (400, 300), {(96, 48): pixels})
    lesion = {row.position: row.unscored for row in rows_of(manifest, whole=True) if row.label}
    assert lesion == {(1, 1): "background", (2, 1): "ink", (3, 1): None}
    assert [row.position for row in rows_of(manifest)] == [(3, 1)]
    [row] = rows_of(write_pyramid(tmp_path / "tumor/a.tiff", (400, 300), {}).parent, whole=True)
    assert (row.label, row.slide_label, row.unscored) == (None, True, "background")
