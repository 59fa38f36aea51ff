import shutil
from collections import Counter

import pytest
from PIL import Image

import pcir
from pcir import InputError
from pcir.data import Declared, Labels, select_for_fitting
from pcir.slides import is_slides, open_patches, score_slides, sources
from pcir.slides.sources import list_slides
from tests.models.slides.outlined import rows_of
from tests.models.slides.outputs import SITE, read_csv
from tests.models.slides.pyramids import tissue, write_dicom

UUID = "aaaaaaa{}-0000-4000-8000-000000000000"


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def table(folder, text):
    (folder / "slides.csv").write_text(text)
    return folder / "slides.csv"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("case_id,slide_id,label\n007,0042,normal_tissue\n", ("0042.svs", "0042", "007", False)),
        ("slide_id,process,status\n0042.svs,1,tbp\n", ("0042.svs", "0042.svs", None, None)),
        ("wsi,mpp\nday/B.1.ome.tif,0.5\n", ("B.1.ome.tif", "day/B.1.ome.tif", None, None)),
        ("PATIENT,FILENAME\np1,b.1.h5\n", ("B.1.ome.tif", None, "p1", None)),
        (
            "slide_id,label\nTCGA-01,tumor\nTotal,1\n",
            (f"TCGA-01.{UUID.format(0)}.svs", "TCGA-01", None, True),
        ),
    ],
    ids=["CLAM", "CLAM's process list", "Trident", "STAMP", "GDC, with a total"],
)
def test_other_tools_tables_find_their_slides_by_name(tmp_path, text, expected):
    touch(
        tmp_path / "scans",
        "0042.svs",
        "42.svs",
        "day/B.1.ome.tif",
        f"a0/TCGA-01.{UUID.format(0)}.svs",
    )
    declared = Declared(slide_folder=tmp_path / "scans")
    assert is_slides(table(tmp_path, text), declared=declared)
    [found] = list_slides(tmp_path / "slides.csv", declared, labels=Labels()).slides
    assert (found.file.name, found.slide, found.patient, found.label) == expected
    assert (found.file.is_file(), found.problem) == (True, None)


def test_stamps_two_tables_are_joined_by_patient(make_slide, scorer, tmp_path):
    for seed, name in enumerate(["a/HE.tiff", "b/HE.tiff", "c.1.tiff"]):
        make_slide(f"scans/{name}", seed=seed)
    slides = table(tmp_path, "PATIENT,FILENAME\n007,a/HE.h5\nP2,b\\HE.h5\nP3,uni-1f/c.1.h5\n")
    clinical = tmp_path / "clini.csv"
    clinical.write_text("PATIENT,AGE,Site,isMSIH\nP2,61,left,MSIH\n007,70,right,MSS\nP9,5,,NA\n")
    options = {"slide_folder": tmp_path / "scans", "columns": f"label={clinical}#isMSIH"}
    rows = rows_of(slides, normal="MSS", **options)
    assert {(r.image.source.file.parent.name, r.patient, r.site, r.slide_label) for r in rows} == {
        ("a", "007", "default", False),
        ("b", "P2", "default", True),
        ("scans", "P3", "default", None),
    }
    entries = score_slides(scorer, slides, tmp_path / "out", **options).entries
    assert {entry.label for entry in entries} == {"MSS", "MSIH", None}
    clinical.write_text("PATIENT,isMSIH\nP2,yes\nP2,no\n")
    with pytest.raises(InputError, match=r"clini\.csv line 3: P2 has another label"):
        rows_of(slides, **options)


def test_an_id_that_names_no_slide_or_two_fails_alone(make_slide, scorer, tmp_path):
    make_slide("007.tiff")
    touch(tmp_path, "a/HE.svs", "b/HE.svs")
    assert {row.slide for row in rows_of(table(tmp_path, "slide_id\n007\n"))} == {"007"}
    worklist = score_slides(scorer, table(tmp_path, "slide_id\n007\n7\nHE\n"), tmp_path / "out")
    found = {entry.slide: entry for entry in worklist.entries}
    assert found["007"].tiles == 24
    assert "no slide in" in found["7"].message
    assert "could be any of" in found["HE"].message


def test_a_list_that_is_too_long_is_refused_before_any_slide_is_looked_at(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_SLIDES", 100)
    looked_at = []
    with pytest.raises(InputError, match=r"over 100 .*the limit"):
        list_slides(table(tmp_path, "path\n" + "a.svs\n" * 5000), check_path=looked_at.append)
    assert {path.name for path in looked_at} == {"slides.csv"}


def test_folders_name_sites_and_diagnoses_as_they_do_for_patches(tmp_path):
    touch(tmp_path, f"{SITE}/normal/a.svs", f"other/tumor/{UUID.format(1)}/b.svs")
    for options in ({"sites": [SITE]}, {"labels": Labels()}):
        found = list_slides(tmp_path, **options).slides
        assert {(s.site, s.diagnosis) for s in found} == {(SITE, "normal"), ("other", "tumor")}
    touch(tmp_path / "flat", f"{SITE}/a.svs", "monday/b.svs")
    for sites, expected in (([SITE], {SITE, "monday"}), ([], {"default"})):
        assert {s.site for s in list_slides(tmp_path / "flat", sites=sites).slides} == expected


@pytest.mark.parametrize(
    "names",
    [
        ["P12/a.svs", "P12/b.svs", "P13/c.svs"],
        ["normal/P12/a.svs", "tumor/P12/b.svs"],
        ["good/tumor/a.svs"],
    ],
)
def test_folders_of_unknown_meaning_stop_training(tmp_path, names):
    touch(tmp_path, *names)
    with pytest.raises(InputError, match=r'folders "(P12|tumor)".*--layout'):
        rows_of(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["tumor_001.tiff", "normal_001.tiff"],
        [f"{UUID.format(n)}/TCGA-ZZ-0001-{n}1A.{UUID.format(n)}.tiff" for n in range(2)],
    ],
)
def test_slides_are_never_assumed_to_be_normal(make_slide, tmp_path, names):
    for seed, name in enumerate(names):
        make_slide(name, seed=seed)

    def labels(declared):
        dataset = open_patches(tmp_path, declared, mpp=1, tile_size=48)
        return Counter(row.label for row in select_for_fitting(dataset, declared))

    with pytest.raises(InputError, match=r"never assumed to be normal.*--all-normal"):
        labels(Declared())
    assert labels(Declared(all_normal=True)) == {False: 48}


def test_folders_give_diagnoses_and_a_copy_counts_once(make_slide, tmp_path):
    shutil.copy(make_slide("normal/a.tiff"), tmp_path / "normal" / "copy.tiff")
    write_dicom(tmp_path / "tumor" / "b", (400, 300), {(96, 48): tissue(4, 6)})
    for data in (tmp_path, [tmp_path / "normal", tmp_path / "tumor"]):
        found = Counter((row.label, row.slide_label) for row in rows_of(data))
        assert found.keys() == {(False, False), (None, True)}
        assert found[False, False] == 24


def test_every_file_that_looks_like_a_slide_has_a_row(make_slide, scorer, tmp_path, caplog):
    scans = make_slide("scans/one.tiff").parent
    touch(scans, "two.vsi", "_two_/stack1/frame_t.ets", "three.zarr/0/0", "one.jpg")
    worklist = score_slides(scorer, scans, tmp_path / "out")
    assert [row["quality"] == "failed" for row in read_csv(tmp_path / "out/worklist.csv")] == [
        0,
        1,
        1,
    ]
    assert all("Convert it" in entry.message for entry in worklist.entries[1:])
    assert "In SLIDES, pictures beside slides passed over: 1." in worklist.notes()

    (scans / "manifest.csv").write_text("path\none.tiff\n")
    entries = score_slides(scorer, scans, tmp_path / "out").entries
    assert ["is not in" in entry.message for entry in entries[1:]] == [True] * 2
    assert not caplog.records  # A server's log must name no file.
    assert len(rows_of(scans)) == 24
    assert "two.vsi is not in" in caplog.text


def test_a_manifest_may_mix_slides_tiles_and_patches(make_slide, tmp_path):
    make_slide("a.tiff"), make_slide("b.tiff", seed=1)
    patches = [f"{number}.png" for number in range(70)]
    for name in patches:
        Image.fromarray(tissue(1, 1)).save(tmp_path / name)
    lines = [
        "path,site,slide,patient,label,slide_label,mpp,sampling",
        *(f"{name},x,,,1,,1,random" for name in patches),
        "a.tiff,x,A,,0,0,1,complete",
        "b.tiff,x,B,,1,1,1,selected",
        '"b.tiff#xywh=144,96,48,48",x,B,,0,,1,selected',
    ]
    mixed = table(tmp_path, "\n".join(lines))
    assert (is_slides(mixed, 48), is_slides(mixed, 48, mostly=True)) == (True, False)
    assert {row.mpp for row in open_patches(mixed, mpp=None, tile_size=24) if row.position} == {2}
    rows = rows_of(mixed)
    assert Counter((r.slide, r.label, r.slide_label, r.is_selected, r.mpp) for r in rows) == {
        (None, True, None, False, 1): 70,
        ("A", False, False, False, 1): 24,
        ("B", None, True, True, 1): 23,
        ("B", False, None, True, 1): 1,
    }
    assert (rows[-1].image.read() == tissue(4, 6, seed=1)[48:96, 48:96]).all()


def test_the_commands_take_a_mixed_manifest_as_it_is(toy_bundle, make_slide, tmp_path):
    lines = ["path,site,slide,label,slide_label,mpp,sampling"]
    for seed in range(3):
        make_slide(f"{seed}.tiff", seed=seed)
        lines.append(f"{seed}.tiff,new,S{seed},{seed // 2},{seed // 2},1,complete")
        Image.fromarray(tissue(1, 1, anomalous=((0, 0),), seed=seed)).save(tmp_path / f"{seed}.png")
        lines.append(f"{seed}.png,new,,1,,1,random")
    mixed, model = table(tmp_path, "\n".join(lines)), tmp_path / "model"
    calibrated = pcir.calibrate(toy_bundle, mixed, model, model_mpp=1)
    assert calibrated.sites["new"].whole_slides == 2
    evaluation = pcir.evaluate(toy_bundle, mixed, model_mpp=1)
    comparison = pcir.compare(toy_bundle, model, mixed, model_mpp=1)
    assert (len(evaluation.slides), len(evaluation.outcomes)) == (3, 3 * 24 + 3)
    assert [(len(e.slides), len(e.outcomes)) for e in (comparison.a, comparison.b)] == [(3, 75)] * 2
