import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

import pcir
from pcir.batch.work import default_work
from pcir.bundle import write_bundle
from tests.models.batch.runs import command, interrupt, read_rows, run, write_manifest
from tests.parser_race import raced
from tests.toy import write_toy_bundle

# Dies just before the Nth rename, which is how every file of a run takes its place.
KILLED = """
import itertools, os, signal, sys
from pcir_cli.main import main

fatal, renames = int(sys.argv.pop(1)), itertools.count(1)

def audit(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith(".tmp") and next(renames) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(audit)
main()
"""


def assert_as_unbroken(scorer, manifest, out, *, resumed, **options):
    summary = run(scorer, manifest, out, **options)
    unbroken = out.with_stem("unbroken")
    assert run(scorer, manifest, unbroken, **options).sites == summary.sites
    assert out.read_bytes() == unbroken.read_bytes()
    assert summary.resumed == resumed
    assert not list(out.parent.glob(".*"))


@pytest.mark.parametrize(
    ("rename", "name", "resumed"),
    [(3, "out.parquet", 256), (5, "out.csv", 600), (6, "out.csv", 600)],
    ids=["saving a shard", "before the table", "before the record"],
)
def test_a_killed_run_resumes(scorer, toy_bundle, manifest, tmp_path, rename, name, resumed):
    out = tmp_path / name
    arguments = [str(rename), "score", toy_bundle, manifest, "--out", out, "--runtime", "cpu"]
    killed = subprocess.run([sys.executable, "-c", KILLED, *arguments], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert out.exists() == (rename == 6)
    assert_as_unbroken(scorer, manifest, out, resumed=resumed)


@pytest.mark.system
def test_a_full_disk_is_explained_and_resumed(scorer, toy_bundle, manifest, tmp_path):
    disk, unbroken = tmp_path / "disk", tmp_path / "unbroken.csv"
    disk.mkdir()
    run(scorer, manifest, unbroken)
    script = """
        mount -t tmpfs -o size=16k tmpfs "$DISK" || exit
        size=16
        until "$@"; do
            test ! -e "$DISK/out.csv" -a $size -lt 4096 || exit
            size=$((size * 4)); mount -o remount,size=${size}k "$DISK"
        done
        cmp "$DISK/out.csv" "$UNBROKEN"
    """
    score = command(toy_bundle, manifest, "--out", disk / "out.csv")
    done = subprocess.run(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *score],
        env={**os.environ, "DISK": str(disk), "UNBROKEN": str(unbroken)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "No space left on device. What is scored so far is kept" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_cancelled_run_keeps_the_old_output_and_scores_nothing_twice(scorer, manifest, tmp_path):
    out, work, assessed, steps = tmp_path / "out.csv", tmp_path / "work", [], []
    out.write_text("old")
    work.mkdir()
    (work / "notes.txt").write_text("mine")
    interrupt(scorer, manifest, out, work=work)
    assert out.read_text() == "old"

    def assess(batch):
        assessed.extend(batch)
        return scorer.assess(batch)

    run(scorer, manifest, out, work=work, assess=assess, progress=lambda *step: steps.append(step))
    assert len(assessed) == 600 - 512
    assert steps == [(0, 600), (256, 600), (512, 600), (600, 600)]
    assert [file.name for file in work.iterdir()] == ["notes.txt"]


def test_another_threads_parsing_spoils_no_shard(scorer, manifest, tmp_path):
    out = tmp_path / "out.csv"
    interrupt(scorer, manifest, out)
    with raced():
        assert run(scorer, manifest, out).resumed == 512


@pytest.mark.parametrize("change", ["model", "calibration", "false alarm rate", "heatmaps"])
def test_another_recipe_starts_again(scorer, manifest, tmp_path, caplog, change):
    out, bundle, other = tmp_path / "out.csv", scorer.bundle, tmp_path / "other"
    interrupt(scorer, manifest, out, after=256)
    options = {}
    if change == "model":
        normals = write_manifest(
            tmp_path / "n.csv", [r["path"] for r in read_rows(manifest)[3:203]]
        )
        scorer = pcir.load(write_toy_bundle(other, normals, seed=1), threads=1)
    elif change == "calibration":
        pooled = replace(bundle.calibration, sites={})
        write_bundle(other, bundle.metadata, pooled, bundle.contents())
        scorer = pcir.load(other, threads=1)
    elif change == "false alarm rate":
        scorer = pcir.load(bundle.path, false_alarm_rate=0.2, threads=1)
    else:
        options = {"heatmaps": tmp_path / "maps"}
    assert_as_unbroken(scorer, manifest, out, resumed=0, **options)
    assert f"Changed since the interrupted run: {change}" in caplog.text


@pytest.mark.parametrize("change", ["pixels", "appeared", "row", "torn shard"])
def test_only_what_changed_is_scored_again(scorer, manifest, tmp_path, change):
    out, own = tmp_path / "out.csv", manifest.with_name("own.png")
    Image.new("RGB", (48, 48), "purple").save(own, "BMP")
    interrupt(scorer, manifest, out)
    if change == "pixels":  # With the same size and modification time.
        before = own.stat()
        Image.new("RGB", (48, 48), "white").save(own, "BMP")
        os.utime(own, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "appeared":
        own.with_name("missing.png").write_bytes(own.read_bytes())
    elif change == "row":
        manifest.write_text(manifest.read_text().replace("own.png,elsewhere", "own.png,new"))
    else:
        part = min(default_work(out).glob("*-part"))
        data = part.read_bytes()
        part.write_bytes(data[:1000] + bytes(100) + data[1100:])
    assert_as_unbroken(scorer, manifest, out, resumed=256)


def test_data_that_changes_during_a_run_is_not_published(scorer, manifest, tmp_path):
    out = tmp_path / "out.csv"

    def progress(done, total):
        if done == total:
            Image.new("RGB", (48, 48), "white").save(manifest.with_name("own.png"))

    with pytest.raises(pcir.PcirError, match=r"DATA changed .* row 257"):
        run(scorer, manifest, out, progress=progress)
    assert not out.exists()
    assert_as_unbroken(scorer, manifest, out, resumed=600 - 256)


def test_the_output_may_stand_among_the_data(scorer, manifest):
    interrupt(scorer, manifest, manifest.with_name("out.csv"))
    assert_as_unbroken(scorer, manifest, manifest.with_name("out.csv"), resumed=512)


def test_a_second_run_on_one_output_is_turned_away(scorer, toy_bundle, manifest, tmp_path):
    out, rivals = tmp_path / "out.csv", []

    def progress(done, total):
        if done == 256:
            arguments = command(toy_bundle, manifest, "--out", out, "--false-alarm-rate", 0.5)
            rivals.append(subprocess.run(arguments, capture_output=True, text=True, check=False))

    run(scorer, manifest, out, progress=progress)
    assert rivals[0].returncode == 1
    assert "Another run is writing" in rivals[0].stderr
    run(scorer, manifest, tmp_path / "alone.csv")
    assert out.read_bytes() == (tmp_path / "alone.csv").read_bytes()


def test_another_outputs_unfinished_work_is_left_alone(scorer, manifest, tmp_path):
    interrupt(scorer, manifest, tmp_path / "first.csv", work=tmp_path / "work")
    with pytest.raises(pcir.InputError, match=r"unfinished work of \.\./first\.csv"):
        run(scorer, manifest, tmp_path / "second.csv", work=tmp_path / "work")
    assert run(scorer, manifest, tmp_path / "first.csv", work=tmp_path / "work").resumed == 512


def test_work_from_a_newer_pcir_is_refused(scorer, manifest, tmp_path):
    (tmp_path / "pcir-recipe.json").write_text('{"format_version": 99}')
    with pytest.raises(pcir.InputError, match="format 99"):
        run(scorer, manifest, tmp_path / "out.csv", work=tmp_path)
