import gzip
import json
import tracemalloc
import zipfile
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcir import InputError
from pcir.data import Labels
from pcir.slides import annotations, open_slide, score_slides
from pcir.slides.annotations import read_annotations
from pcir.slides.tiling.grid import Grid
from tests.models.slides.outlined import drawn, feature, ring, rows_of
from tests.models.slides.pyramids import tissue, write_leica, write_pyramid

LESION, HOLE, ABOVE = (0, 1, 6, 3), (1, 2, 2, 1), (0, 0, 6, 1)
WITH_HOLE = "NNNNNN TTTTTT T..TTT TTTTTT"
TUMOUR, NORMAL = feature("Tumor", *LESION, hole=ring(*HOLE)), feature("Normal", *ABOVE)
NAN = [{"name": "Area µm^2", "value": float("nan")}]
CELLS = [
    feature("Positive", 0, 0, 0.2, 0.2, object_type="cell", measurements=NAN),
    feature("Negative", 0, 1, 0.2, 0.2, objectType="detection"),
    feature("Tumor", 1, 0, 0.2, 0.2) | {"id": "PathCellObject"},
    feature("Tumor", 2, 0, 0.2, 0.2) | {"id": "PathDetectionObject"},
]


def collection(*features):
    return json.dumps({"type": "FeatureCollection", "features": features}, ensure_ascii=False)


def asap(*outlines, comma=False):
    def one(group, points, kind="Polygon"):
        each = [
            f'<Coordinate Order="{n}" X="{x:.1f}" Y="{y:.1f}"/>' for n, (x, y) in enumerate(points)
        ]
        text = "".join(each[::2] + each[1::2]).replace(".", "," if comma else ".")
        head = f'<Annotation Name="Annotation 0" Type="{kind}" PartOfGroup="{group}">'
        return f"{head}<Coordinates>{text}</Coordinates></Annotation>"

    body = "".join(one(*outline) for outline in outlines)
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"


def region(points, kind=0, text="", negative=0):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    head = f'<Region Type="{kind}" Text="{text}" NegativeROA="{negative}">'
    return f"{head}<Vertices>{vertices}</Vertices></Region>"


def imagescope(**layers):
    each = (
        f'<Annotation Name="{name}"><Regions>{"".join(regions)}</Regions></Annotation>'
        for name, regions in layers.items()
    )
    return f"<Annotations>{''.join(each)}</Annotations>"


CAMELYON16 = asap(("_0", ring(*LESION)), ("_2", ring(*HOLE)))
IMAGESCOPE = imagescope(
    Tumor=[region(ring(*LESION), text="1"), region(ring(*HOLE), negative=1)],
    Layer2=[region(ring(*ABOVE)[:3:2], 1, "Normal"), region(ring(0, 0)[:2], 4, "a ruler")],
)
NESTED = collection(feature("Normal", 0, 0, 6, 4, childObjects=[TUMOUR, *CELLS]))
ROOT = {"type": "Feature", "properties": {"objectType": "root", "children": [TUMOUR, NORMAL]}}


def save(path, text):
    data = text if isinstance(text, bytes) else text.encode()
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("objects.geojson", data)
            archive.writestr("__MACOSX/._objects.geojson", b"")
    else:
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


FORMS = {
    "flat": ("slide.geojson", collection(TUMOUR, NORMAL), WITH_HOLE),
    "a list with a mark": ("slide.tiff.json", "\ufeff" + json.dumps([TUMOUR, NORMAL]), WITH_HOLE),
    "detections": ("SLIDE.GeoJSON", collection(*CELLS, TUMOUR, NORMAL), WITH_HOLE),
    "nested": ("slide.geojson", NESTED, WITH_HOLE),
    "a root": ("slide.geojson", json.dumps(ROOT), WITH_HOLE),
    "gzip": ("slide.geojson.gz", NESTED, WITH_HOLE),
    "zip": ("slide.zip", NESTED, WITH_HOLE),
    "imagescope": ("slide.xml", IMAGESCOPE, WITH_HOLE),
    "utf-16": ("slide.xml", IMAGESCOPE.encode("utf-16"), WITH_HOLE),
    "an ellipse and an exclusion": (
        "slide.xml",
        imagescope(Tumor=[region(ring(0, 0, 4, 4)[:3:2], 2), region(ring(5, 0), negative=1)]),
        ".TT... TTTT.. TTTT.. .TT...",
    ),
    "camelyon16": ("slide.xml", CAMELYON16, "...... TTTTTT TNNTTT TTTTTT"),
    "camelyon17": (
        "slide.xml",
        asap(("metastases", ring(*LESION), "Spline"), ("normal", ring(*HOLE)), comma=True),
        "...... TTTTTT TNNTTT TTTTTT",
    ),
    "dots": ("slide.xml", asap(("Tumor", ring(*LESION), "PointSet")), " ".join(["??????"] * 4)),
}


@pytest.mark.parametrize(("name", "text", "expected"), FORMS.values(), ids=FORMS)
def test_each_form_is_found_beside_its_slide_and_labels_it(make_slide, name, text, expected):
    save((slide := make_slide()).with_name(name), text)
    rows = rows_of(slide)
    assert (drawn(rows), {row.slide_label for row in rows}) == (expected, {True})


@pytest.mark.parametrize(
    ("parts", "normal", "expected"),
    [
        (["Stroma", "Tumor"], "Stroma", "T"),
        (["Tumor", "Negative"], None, "T"),
        (["Stroma", "Positive"], "Stroma", "N"),
        (["Tumor", "Stroma"], "Tumor: Stroma", "N"),
        (["Tumor", "Ignore*"], None, "."),
        (["Normal", "DCIS"], None, None),
    ],
)
def test_a_derived_class_is_read_whole(make_slide, parts, normal, expected):
    outline = feature(None, 0, 0, classification={"names": parts})
    save((slide := make_slide()).with_suffix(".geojson"), collection(outline))
    if expected:
        assert drawn(rows_of(slide, normal=normal))[0] == expected
    else:
        with pytest.raises(InputError, match='class "Normal: DCIS" is neither'):
            rows_of(slide)


def test_xml_counts_from_the_images_corner_and_qupath_from_its_bounds(tmp_path):
    path = write_leica(tmp_path / "a.scn", (3000, 4000), (1000, 2000), tissue(4, 6))
    xml = save(tmp_path / "a.xml", asap(("_0", [(x + 1000, y + 2000) for x, y in ring(0, 0)])))
    geojson = save(tmp_path / "a.geojson", collection(feature("Tumor", 0, 0)))
    with open_slide(path) as slide:
        found = [read_annotations(file, slide).outlines[0].area.bounds for file in (xml, geojson)]
    assert found == [(96, 48, 144, 96)] * 2


def test_a_folder_of_annotations_is_searched_by_name(make_slide, tmp_path):
    slide, folder = make_slide("scans/a.ome.tif"), tmp_path / "outlines"
    save(slide.with_name("a.xml"), "<ScannerSettings/>")
    assert {row.slide_label for row in rows_of(slide)} == {None}
    save(folder / "b.xml", CAMELYON16)
    with pytest.raises(InputError, match="has no file that is named as a slide is"):
        rows_of(slide, annotations=folder)
    save(folder / "batch" / "A.xml", IMAGESCOPE)
    assert drawn(rows_of(slide, annotations=folder)) == WITH_HOLE
    with pytest.raises(InputError, match=r"A\.xml could be for"):
        rows_of([slide, make_slide("other/a.tif", seed=1)], annotations=folder)
    save(folder / "a.geojson", NESTED)
    with pytest.raises(InputError, match="its annotations could be any of"):
        rows_of(slide, annotations=folder)


def test_a_region_smaller_than_a_tile_is_named_as_the_cause(make_slide, scorer, tmp_path):
    save(make_slide().with_suffix(".geojson"), collection(feature("Region*", 0, 0, 0.5, 0.5)))
    [entry] = score_slides(scorer, tmp_path / "slide.tiff", tmp_path / "out").entries
    assert (entry.quality, "regions are too small" in entry.message) == ("failed", True)


ENTITIES = '<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><Annotations>&c;</Annotations>'


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.xml", ENTITIES, "EntitiesForbidden"),
        ("a.xml", "<session/>", "begins with <session>"),
        ("a.xml", CAMELYON16[:-30], "unclosed token|no element found"),
        ("a.geojson", NESTED[:-30], "Parse error"),
        ("a.geojson", "[" * 50_000, "depth"),
        ("a.geojson", '{"type": "Feature"}', "'geometry' is missing"),
        ("a.json", '{"shapes": []}', "other than features"),
        ("a.geojson", NESTED.replace("96", "NaN"), "coordinate|closed"),
        ("a.geojson.gz", " " * 2**20, "unpacks to over"),
        ("a.qpdata", b"\xac\xed\x00\x05", "Export objects as GeoJSON"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_is_no_annotation_file_is_refused(grid, tmp_path, monkeypatch, name, text, cause):
    monkeypatch.setattr(annotations, "MAX_BYTES", 2**16)
    with pytest.raises(InputError, match=f"{name} cannot be read as annotations.*({cause})"):
        read_annotations(save(tmp_path / name, text), grid.slide)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    path = write_pyramid(tmp_path_factory.mktemp("mutations") / "a.tiff", (400, 300), {})
    with open_slide(path) as slide:
        yield Grid.over(slide, 48, 1.0)


SPLICES = st.sampled_from([b"", b"-", b"9" * 9, b"e99", b"null", b"[]", b"{}", b'"', b",", b"\xff"])


@pytest.mark.parametrize("form", ["nested", "gzip", "zip", "camelyon16", "imagescope"])
@settings(max_examples=150, derandomize=True, deadline=5000, database=None)
@given(data=st.data())
def test_any_damage_gives_labels_or_an_input_error(grid, form, data):
    name, text, _ = FORMS[form]
    path = save(grid.slide.path.with_name(name), text)
    sound = path.read_bytes()
    start = data.draw(st.integers(0, len(sound)))
    length = data.draw(st.sampled_from([0, 1, 2, 8, 64, len(sound)]))
    splice = data.draw(SPLICES | st.binary(max_size=2))
    path.write_bytes(sound[:start] + splice + sound[start + length :])
    tracemalloc.start()
    try:
        with suppress(InputError):
            found = read_annotations(path, grid.slide)
            assert found.allowed_tiles(grid).shape == grid.shape
            assert found.label_tiles(grid, None, Labels(), Counter())[0].shape == grid.shape
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_detections(grid, tmp_path):
    """They are all children of one outline, so that no feature can be read whole either."""
    cell = feature("Positive", 0, 0, objectType="cell", measurements={"Area": 1.5})
    path = save(
        tmp_path / "a.geojson", collection(feature("Tumor", 0, 0, childObjects=[cell] * 20_000))
    )
    read_annotations(save(tmp_path / "warm.geojson", NESTED), grid.slide)
    tracemalloc.start()
    try:
        assert len(read_annotations(path, grid.slide).outlines) == 1
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()
