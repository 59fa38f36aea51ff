import re
from dataclasses import replace

import pytest

from pcir import load
from pcir.data import open_data
from pcir.evaluation.evaluate import score_rows, summarise
from pcir.evaluation.report import render_report
from tests.commands import pcir

HOSTILE = r"<b id=x>$\frac$"


def page_of(bundle, rows):
    scorer = load(bundle, threads=1)
    outcomes = score_rows(scorer, rows)
    return render_report(scorer, "rows.csv", outcomes, summarise(scorer, outcomes))


def test_the_page_has_every_part_and_loads_nothing(toy_bundle, synthetic_manifest, tmp_path):
    header, *lines = synthetic_manifest.read_text().splitlines()
    few = synthetic_manifest.with_name("few.csv")
    few.write_text("\n".join([header, *lines[::4]]))
    pcir("evaluate", toy_bundle, few, "--report", tmp_path / "new/report.html")
    page = (tmp_path / "new/report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page) == [
        "ROC and scores, by site",
        "False alarms against the promised rate",
        "Embeddings, by site",
        "Most anomalous",
        "Worst false alarms",
        "Worst misses",
    ]
    assert page.count("Its heat map") >= 10
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}


@pytest.mark.parametrize("label", [False, True])
def test_names_stay_text_and_one_label_is_enough(toy_bundle, synthetic_manifest, label):
    rows = [row for row in open_data(synthetic_manifest) if row.label is label][:12]
    page = page_of(toy_bundle, [replace(row, site=HOSTILE, path=HOSTILE) for row in rows])
    assert "<b id=x>" not in page
    assert "&lt;b id=x&gt;" in page


def test_a_report_never_takes_the_place_of_a_manifest(toy_bundle, synthetic_manifest):
    done = pcir(
        "evaluate", toy_bundle, synthetic_manifest, "--report", synthetic_manifest, status=2
    )
    assert "End its name with .html" in done.stderr
