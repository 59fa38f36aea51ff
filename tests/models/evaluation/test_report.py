import errno
import re
from dataclasses import replace

import pytest

import pcir
from pcir.bundle.metadata import Check
from pcir.data import open_data
from pcir.evaluation.evaluate import summarise
from pcir.evaluation.outcomes import score_rows
from pcir.evaluation.report import report_evaluation
from pcir.imaging.decode import read_image

HOSTILE = r"<b id=x>$\frac$"


def banner_of(page):
    return re.search(r'class="banner (\w+)">(.*?)</div>', page, re.DOTALL).groups()


def test_the_page_has_every_part_and_loads_nothing(scorer, frame, tmp_path):
    report = tmp_path / "new/report.html"
    evaluation = pcir.evaluate(scorer, frame, report=report, false_alarm_rate=0.8)
    page = report.read_text()
    assert re.findall("<h2>(.*)</h2>", page)[-6:] == [
        "ROC and scores, by site",
        "False positives against the promised rate",
        "Embeddings, by site",
        "Most anomalous",
        "Worst false positives",
        "Worst misses",
    ]
    assert page.count('alt="Its heat map"') == page.count("Model: flagged") >= 10
    assert set(re.findall("Model: ([a-z ]+)", page)) <= {"flagged", "not flagged"}
    assert "Each label is the true one" in page
    assert evaluation.revision in page
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}


def test_the_banner_is_this_evaluations_and_not_trainings(scorer, frame, tmp_path):
    passed = {"check": Check(verdict="beats_baseline", message="It beats the baseline.")}
    bundle = replace(scorer.bundle, metadata=scorer.bundle.metadata.model_copy(update=passed))
    swapped = frame.assign(label=1 - frame.label)[:9]
    pcir.evaluate(pcir.Scorer(bundle, scorer.runtime), swapped, report=tmp_path / "r.html")
    tone, text = banner_of((tmp_path / "r.html").read_text())
    assert tone == "bad"
    assert "does NOT beat" in text


@pytest.mark.parametrize("label", [0, 1])
def test_names_stay_text_and_one_label_is_enough(scorer, frame, tmp_path, label):
    pcir.evaluate(scorer, frame[frame.label == label][:9], site=HOSTILE, report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<b id=x>" not in page
    assert "&lt;b id=x&gt;" in page
    assert banner_of(page)[0] == "unclear"


def test_a_comparison_shows_the_patches_that_only_one_model_flags(scorer, frame, tmp_path):
    loose = pcir.Scorer(scorer.bundle, scorer.runtime, 0.9)
    comparison = pcir.compare(scorer, loose, frame, site="synthetic-a", report=tmp_path / "r.html")
    of_a, of_b = (tmp_path / "r.html").read_text().split("Flagged by B only")
    assert "<figure>" not in of_a
    assert of_b.count("A: not flagged") == min(10, comparison.overall.only_b) > 0


def test_a_report_never_takes_the_place_of_an_input(scorer, frame, tmp_path):
    manifest, misnamed = tmp_path / "rows.csv", tmp_path / "rows.html"
    for file in (manifest, misnamed):
        frame.to_csv(file, index=False)
    (tmp_path / "link.html").symlink_to(manifest)
    for data, report in ((manifest, manifest), (manifest, "link.html"), (misnamed, misnamed)):
        with pytest.raises(pcir.InputError):
            pcir.evaluate(scorer, data, report=tmp_path / report)
    assert manifest.read_text() == misnamed.read_text() == frame.to_csv(index=False)


def test_a_full_disk_leaves_the_old_report(scorer, frame, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (report := tmp_path / "r.html").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(pcir.PcirError, match=r"r\.html cannot be written: No space"):
        pcir.evaluate(scorer, frame[:2], report=report)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("r.html", "old")]


def test_embeddings_are_of_the_patches_that_were_scored(scorer, frame, tmp_path):
    strips = [
        replace(row, image=read_image(row.image)[:12], any_shape=True)
        for row in open_data(frame[:10])
    ]
    evaluation = summarise(scorer, score_rows(scorer, strips))
    report_evaluation(tmp_path / "r.html", evaluation, scorer, "strips")
    assert "<h2>Embeddings, by site</h2>" in (tmp_path / "r.html").read_text()
