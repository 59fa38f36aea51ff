import json
import os
import shutil
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from pcir import BundleError
from pcir.scorer import Scorer
from pcir.slides import score_slides
from tests.commands import pcir
from tests.models.slides.outputs import SITE, read_csv, read_json
from tests.toy import AT_CHANCE, write_toy_bundle


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def rows(out, *columns):
    return sorted(tuple(row[c] for c in columns) for row in read_csv(out / "worklist.csv"))


def listing(folder, *lines):
    (folder / "slides.csv").write_text("\n".join(["path,slide,patient", *lines]))
    return folder / "slides.csv"


def with_normal_slides(scorer, scores):
    calibration = scorer.bundle.calibration.with_slide_scores({SITE: np.array(scores, np.float32)})
    return Scorer(replace(scorer.bundle, calibration=calibration), scorer.runtime)


@pytest.mark.parametrize(
    ("normal", "p_value", "verdict"),
    [([-99] * 19, "0.05", "true"), ([-99] * 18 + [99], "0.1", "false"), ([-99] * 4, "0.2", "")],
)
def test_a_verdict_needs_enough_normal_slides(scorer, make_slide, out, normal, p_value, verdict):
    worklist = score_slides(with_normal_slides(scorer, normal), make_slide(), out, site=SITE)
    assert rows(out, "p_value", "is_anomaly", "false_alarm_rate") == [(p_value, verdict, "0.05")]
    assert ("rate of 5.0% by slide." if verdict else "needs 19 of its normal") in str(worklist)


def test_two_days_slides_under_one_name_keep_both_rows(scorer, make_slide, out, tmp_path):
    for day in range(2):
        make_slide("HE.tiff", seed=day)
        score_slides(scorer, listing(tmp_path, f"HE.tiff,S{day},P{day}"), out)
    assert rows(out, "slide", "patient", "tiles") == [("S0", "P0", "24"), ("S1", "P1", "24")]


def test_ids_that_look_alike_are_two_slides(scorer, make_slide, out, tmp_path):
    make_slide()
    ids = ["a/b", "a_b", "x" * 60 + "1", "x" * 60 + "2"]
    score_slides(scorer, listing(tmp_path, *(f"slide.tiff,{one}," for one in ids)), out)
    assert [
        read_json(out / f / "summary.json")["slide"] for _, f in rows(out, "slide", "folder")
    ] == ids


@pytest.mark.parametrize(
    "text", ["path\nscans/a.tiff", "path,slide\nscans/a.tiff,A", "slide\na", "FILENAME\na.h5", ""]
)
def test_an_archived_slide_keeps_its_result(scorer, make_slide, out, tmp_path, text):
    slide = make_slide("scans/a.tiff")
    (tmp_path / "slides.csv").write_text(text)
    data = tmp_path / "slides.csv" if text else slide.parent
    options = {"slide_folder": slide.parent if "h5" in text else None}
    first, before = score_slides(scorer, data, out, **options), read_csv(out / "worklist.csv")
    slide.unlink()
    assert score_slides(scorer, data, out, **options).entries == first.entries
    assert read_csv(out / "worklist.csv") == before


def test_a_renamed_file_is_the_same_slide_and_a_copy_is_another(scorer, make_slide, out, tmp_path):
    [first] = score_slides(scorer, make_slide("a.tiff"), out).entries
    renamed = (tmp_path / "a.tiff").rename(tmp_path / "b.tiff")
    assert score_slides(scorer, renamed, out).resumed == 1
    assert rows(out, "slide", "path", "scored_at") == [(first.slide, str(renamed), first.scored_at)]
    score_slides(scorer, shutil.copy(renamed, tmp_path / "c.tiff"), out)
    assert len(rows(out, "slide")) == 2


def test_a_run_that_fails_spoils_no_result(scorer, make_slide, out):
    slide = make_slide(mpp=None)
    score_slides(scorer, slide, out)
    score_slides(scorer, slide, out, slide_mpp=1)
    assert score_slides(scorer, slide, out).entries[0].quality == "failed"
    assert rows(out, "tiles") == [("24",)]


def test_the_table_comes_back_from_the_records(scorer, make_slide, out):
    score_slides(scorer, make_slide("a.tiff"), out)
    for name in ("worklist.csv", "worklist.json"):
        (out / name).unlink()
    score_slides(scorer, make_slide("b.tiff", seed=1), out)
    assert rows(out, "tiles") == [("24",)] * 2


def test_revisions_are_never_ranked_together(scorer, make_slide, out):
    slides = [make_slide(f"{seed}.tiff", seed=seed) for seed in range(4)]
    score_slides(scorer, slides, out)
    # The best and the worst are made another revision's, so that one ranking would enclose ours.
    for row in read_csv(out / "worklist.csv")[::3]:
        path = out / row["folder"] / "summary.json"
        path.write_text(json.dumps(read_json(path) | {"revision": "other"}))
        slides.remove(slides[0].with_name(row["slide"][0] + ".tiff"))
    assert "other revisions apart" in str(score_slides(scorer, slides, out))
    found = [row["revision"] for row in read_csv(out / "worklist.csv")]
    assert found == [scorer.bundle.revision] * 2 + ["other"] * 2


def test_a_slide_that_changes_while_it_is_scored_fails_and_is_tried_again(scorer, make_slide, out):
    slide = make_slide()

    def assess(batch):
        with slide.open("ab") as file:
            file.write(b"more")
        return scorer.assess(batch)

    [entry] = score_slides(scorer, slide, out, assess=assess).entries
    assert (entry.quality, "changed while it was read" in entry.message) == ("failed", True)
    assert score_slides(scorer, slide, out).resumed == 0
    assert rows(out, "tiles") == [("24",)]


def test_a_stand_in_for_assess_gets_one_batch_at_a_time(scorer, make_slide, tmp_path, monkeypatch):
    monkeypatch.setattr(scorer, "bulk_size", 4)  # So that several threads have tiles.
    slide, busy = make_slide(), threading.Lock()

    def assess(batch):
        assert busy.acquire(blocking=False)
        time.sleep(0.02)
        busy.release()
        return scorer.assess(batch)

    for name, hook in (("hooked", assess), ("plain", None)):
        score_slides(scorer, slide, tmp_path / name, assess=hook)
    hooked, plain = (path.read_bytes() for path in tmp_path.glob("*/*/tiles.csv"))
    assert hooked == plain


def test_a_nightly_run_takes_what_is_new_and_whole(toy_bundle, make_slide, out, tmp_path):
    (scans := tmp_path / "scans").mkdir()

    def night(*old):
        for path in old:
            os.utime(path, (0, 1e9))
        return pcir("slide", toy_bundle, scans, "--out", out, "--min-age", 10).stdout

    assert "Slides scored: 0." in night()
    first, second = make_slide("scans/a.tiff"), make_slide("scans/b.tiff", seed=1)
    whole = second.read_bytes()
    second.write_bytes(whole[:2000])
    assert "b.tiff may still be being written" in night(first)
    assert rows(out, "path") == [(str(first),)]
    second.write_bytes(whole)
    assert "Slides scored: 2, 1 of them in an earlier run" in night(second)


def test_a_model_at_chance_needs_force(make_slide, out, tmp_path, synthetic_manifest):
    write_toy_bundle(tmp_path / "model", synthetic_manifest, check=AT_CHANCE)
    with pytest.raises(BundleError, match="no better than chance"):
        score_slides(tmp_path / "model", make_slide(), out, model_mpp=1)
    [entry] = score_slides(tmp_path / "model", make_slide(), out, model_mpp=1, force=True).entries
    assert entry.tiles == 24
