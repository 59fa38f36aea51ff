import hashlib
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pcir import InputError, Scorer, evaluate, score
from pcir.batch import score_dataset
from pcir.batch.ray import choose_runtime
from pcir.data import Dataset, Row, open_data
from pcir.drift.window import SlideId, Window
from pcir.imaging.heatmaps import HeatScale, draw_heat
from tests.models.batch.runs import command, read_record, read_rows, run, write_manifest


def rows_of(rows):
    return Dataset("rows", lambda: iter(rows))


def test_every_input_gets_the_scorers_result_in_order(scorer, manifest, tmp_path):
    summary = run(scorer, manifest, tmp_path / "out.parquet")
    run(scorer, manifest, tmp_path / "out.csv")

    streamed = [scored for _, scored in scorer.stream(open_data(manifest))]
    table = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert len(table) == summary.rows == 600
    for row, text, (result, _) in zip(
        table, read_rows(tmp_path / "out.csv"), streamed, strict=True
    ):
        assert row.pop("path") == text["path"] == result.name
        assert row == {name: getattr(result, name) for name in row}
        assert (float(text["score"]) if text["score"] else None) == result.score
        assert text["is_anomaly"] == {None: "", True: "true", False: "false"}[result.is_anomaly]
    assert [row["status"] for row in table[:4]] == ["rejected"] * 3 + ["ok"]

    for name, site in summary.sites.items():
        window = Window(1000)
        ok = [(r, seen) for r, seen in streamed if r.site == name and r.status == "ok"]
        for result, observation in ok:
            window.extend(SlideId.of(result.slide), [observation])
        assert site.drift == scorer.monitor.report(name, window)
        assert (site.drift.slides, site.drift.patches) == (30, len(ok))
        assert (site.ok, site.ok + site.rejected) == (len(ok), 300)
        assert site.flagged == sum(result.is_anomaly for result, _ in ok)


def test_only_the_table_and_its_record_are_left(scorer, manifest, tmp_path):
    out = tmp_path / "new" / "out.csv"
    run(scorer, manifest, out)
    assert {file.name for file in out.parent.iterdir()} == {"out.csv", "out.csv.provenance.json"}
    record = read_record(out)
    assert record["output_sha256"] == hashlib.sha256(out.read_bytes()).hexdigest()
    assert (record["format_version"], record["model"]) == (3, scorer.bundle.model)
    assert (record["revision"], record["name"]) == (scorer.bundle.revision, "bundle")
    assert record["sites"]["synthetic-a"]["rejected"] == 2


def test_formulas_stay_text_in_csv_and_names_stay_exact_in_parquet(scorer, tmp_path):
    risky = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "'quoted"]
    plain = ["a=b", 'a,"b"\nc', "é"]
    glass = np.full((48, 48, 3), 255, np.uint8)
    dataset = rows_of([Row(name, glass, name, slide=name) for name in risky + plain])
    summary = score_dataset(scorer, dataset, tmp_path / "out.csv")
    score_dataset(scorer, dataset, tmp_path / "out.parquet")
    for column in ("path", "site", "slide"):
        written = [row[column] for row in read_rows(tmp_path / "out.csv")]
        assert written == [f"'{name}" for name in risky] + plain
        assert pq.read_table(tmp_path / "out.parquet")[column].to_pylist() == risky + plain
    assert summary.sites["é"].background == 1


def test_heat_maps_have_distinct_names_inside_their_folder(scorer, patches, tmp_path):
    patches = [next(path for path in patches if scorer.score([path])[0].is_anomaly)]
    names = ["a.png", "a.png", "../../a.png", "/a.png", "..\\a.png", "..", "x" * 400, "\udcff"]
    rows = [Row(name, patches[0]) for name in names] + [Row("bad", b"no image")]
    folder, outside = tmp_path / "maps", tmp_path / "outside"
    folder.mkdir()
    outside.write_text("mine")
    (folder / "0000001-a.png").symlink_to(outside)

    score_dataset(scorer, rows_of(rows), tmp_path / "out.csv", heatmaps=folder)

    *written, rejected = (row["heatmap"] for row in read_rows(tmp_path / "out.csv"))
    assert written == sorted(file.name for file in folder.iterdir())
    assert (len(written), rejected, outside.read_text()) == (len(names), "", "mine")
    [result] = scorer.score(patches[:1], heatmap=True)
    pixels = np.array(Image.open(patches[0]))
    scale = HeatScale.of(scorer.bundle.calibration.pooled, scorer.false_alarm_rate)
    expected = draw_heat(pixels, result.heatmap, result.score, result.is_anomaly, scale)
    assert not np.array_equal(expected, pixels)
    assert np.array_equal(Image.open(folder / written[0]), expected)


def test_a_detector_without_a_map_says_so(scorer, manifest, tmp_path):
    metadata = scorer.bundle.metadata.model_copy(update={"has_heatmap": False})
    mapless = Scorer(replace(scorer.bundle, metadata=metadata), scorer.runtime)
    with pytest.raises(InputError, match="toy scores whole patches and has no heat map"):
        run(mapless, manifest, tmp_path / "out.csv", heatmaps=tmp_path / "maps")


@pytest.mark.parametrize(
    ("out", "heatmaps", "message"),
    [
        ("out.xlsx", None, "neither a .csv nor a .parquet"),
        ("data/own.png/out.csv", None, "it is a file"),
        ("data/../data/manifest.csv", None, "is DATA itself"),
        ("out.csv", "data/own.png", "it is a file"),
    ],
)
def test_bad_destinations_are_refused(toy_bundle, manifest, tmp_path, out, heatmaps, message):
    with pytest.raises(InputError, match=message):
        score(
            toy_bundle,
            str(manifest),
            str(tmp_path / out),
            heatmaps=heatmaps and str(tmp_path / heatmaps),
        )


@pytest.mark.parametrize("work", ["own.png", "own.png/work"])
def test_a_file_in_the_work_folders_way_is_named(scorer, manifest, tmp_path, work):
    with pytest.raises(InputError, match=f"{work} cannot be made: a file is in its way"):
        run(scorer, manifest, tmp_path / "out.csv", work=manifest.parent / work)


def test_heat_maps_may_not_become_the_next_runs_input(toy_bundle, manifest, tmp_path):
    data = manifest.parent
    with pytest.raises(InputError, match="inside DATA"):
        score(toy_bundle, str(data), str(tmp_path / "out.csv"), heatmaps=str(data / "maps"))


def test_the_command_takes_every_split_and_sums_up(toy_bundle, patches, tmp_path):
    data, out = tmp_path / "data.csv", tmp_path / "out.csv"
    data.write_text(f"path,split\n{patches[0]},train\nmissing.png,test\n")
    arguments = command(toy_bundle, data, "--out", out, "--site", "Synthetic-B")
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[1].split()[:4] == ["synthetic-b", "1", "0", "1"]
    assert [row["message"] for row in read_rows(out)] == ["", "no such file"]


def test_a_folders_manifest_is_never_replaced(scorer, manifest):
    folder, before = manifest.parent, manifest.read_bytes()
    (folder / "other.csv").write_text("path\nown.png\n")
    (folder / "link.csv").symlink_to(manifest)
    (folder / "image.csv").symlink_to("own.png")
    for data, out in [
        (folder, manifest),
        (folder, folder / "link.csv"),
        (folder / "other.csv", manifest),
        (manifest, folder / "image.csv"),
    ]:
        with pytest.raises(InputError, match=r"would be lost|its labels"):
            score(scorer, data, out)
    assert manifest.read_bytes() == before


def test_heat_maps_never_take_the_place_of_patches(scorer, patches, tmp_path):
    (tmp_path / "maps").mkdir()
    (tmp_path / "maps/0000001-a.png").write_bytes(patches[0].read_bytes())
    manifest = write_manifest(tmp_path / "m.csv", ["a.png", "maps/0000001-a.png"])
    with pytest.raises(InputError, match="a picture could overwrite"):
        score(scorer, manifest, tmp_path / "out.csv", heatmaps=tmp_path / "maps")
    assert {path.name for path in tmp_path.iterdir()} == {"maps", "m.csv"}


def test_a_table_of_nothing_replaces_no_other(scorer, tmp_path):
    missing = write_manifest(tmp_path / "missing.csv", ["a.png", "b.png"])
    junk = write_manifest(tmp_path / "junk.csv", ["a.png", "missing.csv"])
    out = tmp_path / "out.csv"
    with pytest.raises(InputError, match=r"Not one of DATA's patches.*a\.png: no such file"):
        score(scorer, missing, out)
    assert not out.exists()
    with pytest.raises(InputError, match=r"missing\.csv: not a PNG.*has the reason for each"):
        score(scorer, junk, out)
    assert [row["status"] for row in read_rows(out)] == ["rejected"] * 2
    out.write_text("good")
    for data in (missing, junk):
        with pytest.raises(InputError, match="Nothing was written"):
            score(scorer, data, out)
    assert out.read_text() == "good"
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_frame_goes_in_and_a_frame_comes_out(scorer, patches, tmp_path, name):
    Image.open(patches[0]).resize((96, 96)).save(tmp_path / "large.png")
    paths = [str(patches[0]), str(tmp_path / "large.png"), str(tmp_path / "absent.png")]
    given = pd.DataFrame({"path": paths, "slide": ["007", "-1", "'a"], "label": "no label word"})
    table = score(scorer, given, tmp_path / name)
    found = table.to_pandas()
    assert (found.path.tolist(), found.slide.tolist()) == (paths, given.slide.tolist())
    assert found.score[0] == pytest.approx(scorer.score(paths)[0].score)
    assert found.score.isna().tolist() == [False, False, True]
    assert "Patches resized to the model's input: 1." in table.notes()


def test_a_table_with_labels_added_finds_its_patches_from_another_folder(
    scorer, synthetic_manifest, tmp_path
):
    table = score(scorer, synthetic_manifest, tmp_path / "out.csv").to_pandas()
    labels = [int(row.label) for row in open_data(synthetic_manifest)]
    table.assign(label=labels)[:30].to_csv(tmp_path / "out.csv", index=False)
    overall = evaluate(scorer, tmp_path / "out.csv").overall
    assert (overall.normal + overall.anomalous, overall.rejected) == (30, 0)


def test_a_cluster_with_no_gpu_yet_is_waited_for_and_a_lone_machine_is_not(caplog):
    assert choose_runtime("cuda", has_gpu=False, can_grow=True) == "cuda"
    assert "waits for one to join" in caplog.text
    assert choose_runtime("auto", has_gpu=False, can_grow=True) == "cpu"
    with pytest.raises(InputError, match="no GPU on this machine"):
        choose_runtime("cuda", has_gpu=False, can_grow=False)
