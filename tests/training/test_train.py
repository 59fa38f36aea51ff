"""Whole runs, from Python and from the command line."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pandas
import pytest
import safetensors.torch
import timm
import torch

import pcir
from pcir import finishing
from pcir.bundle import NEIGHBOURS, WEIGHTS, open_bundle
from pcir.data import open_data
from pcir.errors import InputError
from pcir.imaging.decode import ReadFailure
from pcir_training import train
from pcir_training.detectors import DETECTORS
from pcir_training.options import WEIGHT_GRID, resolve_options
from pcir_training.pipeline import train_bundle
from pcir_training.splits import make_plan
from pcir_training.trainer.fit import fit_detector
from tests.models.slides import pyramids
from tests.release import inputs
from tests.training import tiny

SMALL = {"max_patches": 96, "input_size": 32, "batch_size": 8, "epochs": 1, "device": "cpu"}


def write_weights(path, backbone):
    torch.manual_seed(123)
    safetensors.torch.save_file(timm.create_model(backbone).state_dict(), path)
    return path


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    file = tmp_path_factory.mktemp("weights") / "own.safetensors"
    return SMALL | {"weights": write_weights(file, "resnet18")}


@pytest.fixture(scope="module")
def bundle(synthetic_manifest, small, tmp_path_factory):
    return open_bundle(train(synthetic_manifest, tmp_path_factory.mktemp("first") / "out", **small))


def command(data, out, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [sys.executable, "-m", "pcir_cli", "train", data, "--out", out, *flags]


def finish(command, **variables):
    environment = os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, timeout=900, env=environment)


def test_the_same_seed_gives_the_same_model_and_another_does_not(
    bundle, synthetic_manifest, small, tmp_path, monkeypatch
):
    assert open_bundle(train(synthetic_manifest, tmp_path / "a", **small)).model == bundle.model
    tiny.register(monkeypatch)
    plan = make_plan(tiny.rows(slides=12), tiny.options())
    first, second = (fit_detector(plan, tiny.options(detector="tiny", seed=n)) for n in (0, 1))
    assert not torch.equal(tiny.weights(first), tiny.weights(second))


def test_the_weights_file_is_what_the_model_holds_and_only_its_name_is_recorded(bundle, small):
    given = safetensors.torch.load_file(small["weights"])["layer1.0.conv1.weight"]
    held = safetensors.torch.load(bundle.read(WEIGHTS))
    assert any(torch.equal(tensor, given) for tensor in held.values())
    assert bundle.metadata.options["weights"] == "own.safetensors"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "there is no such file"),
        (lambda path: path.write_text("<html>Log in</html>"), "does not hold weights for resnet18"),
        (lambda path: write_weights(path, "test_resnet"), "does not hold weights for resnet18"),
        (lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path), "does not hold"),
    ],
)
def test_a_wrong_weights_file_is_refused(synthetic_manifest, tmp_path, write, message):
    write(file := tmp_path / "wrong.safetensors")
    with pytest.raises(InputError, match=f"wrong.safetensors.* {message}"):
        train(synthetic_manifest, tmp_path / "out", weights=file, **SMALL)


@pytest.mark.system
def test_offline_the_error_says_how_to_bring_the_weights(synthetic_manifest, tmp_path):
    arguments = command(synthetic_manifest, tmp_path / "out", **SMALL)
    done = finish(arguments, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty"))
    assert (done.returncode, done.stdout) == (1, "")
    assert "resolve/main/model.safetensors, bring it here, and add --weights" in done.stderr
    assert "Traceback" not in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"device": "cuda:63"}, "--device is cuda:63, but torch finds"),
        ({"precision": "fp16"}, "fp16 needs a CUDA device"),
        ({"known_anomalies": 4}, "cannot use --known-anomalies"),
        ({"processes": 3, "batch_size": 8}, "shared between 3 processes"),
    ],
)
def test_what_cannot_work_is_refused_before_the_data_is_read(monkeypatch, tmp_path, given, message):
    tiny.register(monkeypatch)
    options = resolve_options({"detector": "tiny", **given})
    with pytest.raises(InputError, match=message):
        train_bundle(tiny.dataset(None), tmp_path / "out", options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"weights": "absent.safetensors"}, "there is no such file"),
        ({"backbone": "resnet81"}, 'no backbone "resnet81"'),
        ({"backbone": "hfnet"}, 'no backbone "hfnet"'),
        ({"backbone": "encoders/absent"}, "it is not a folder"),
        ({"weights": __file__}, "does not hold weights for resnet18"),
    ],
)
def test_a_wrong_backbone_is_refused_before_the_data_is_read(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        train_bundle(tiny.dataset(None), tmp_path / "out", resolve_options(given))


def test_auroc_is_logged_on_rows_that_the_check_leaves_out_and_changes_no_weight(
    monkeypatch, tmp_path, caplog
):
    tiny.register(monkeypatch)
    caplog.set_level(logging.INFO, "pcir_training")
    data = tiny.dataset(tiny.rows(slides=8, normal=9, anomalous=9))
    plain, watched = (
        train_bundle(
            data, tmp_path / "out", resolve_options({"detector": "tiny", "auroc_checks": n})
        )
        for n in (0, 2)
    )
    assert re.findall(r"Step (\d+) of 28: validation AUROC [01]\.", caplog.text) == ["14", "28"]
    assert "36 normal and 36 anomalous" in plain.metadata.check.message
    assert "24 normal and 24 anomalous" in watched.metadata.check.message
    assert watched.model == plain.model
    assert watched.calibration.pooled.scores == pytest.approx(plain.calibration.pooled.scores)


def test_one_site_trains_and_says_what_that_means(monkeypatch, tmp_path, caplog):
    tiny.register(monkeypatch)
    rows, options = (
        tiny.rows("a", slides=20),
        resolve_options({"detector": "tiny", "pcir_weight": "auto"}),
    )
    bundle = train_bundle(tiny.dataset(rows), tmp_path / "out", options)
    assert "one site, so the PCIR penalty is zero" in caplog.text
    assert bundle.metadata.options["pcir_weight"] == 0
    assert pcir.load(bundle.path).score([rows[0].image])[0].score > 0


def test_auto_records_its_sweep_and_success_leaves_no_checkpoint(monkeypatch, tmp_path, caplog):
    tiny.register(monkeypatch)
    caplog.set_level(logging.INFO, "pcir_training")
    data = tiny.dataset(tiny.rows("abc", slides=8, anomalous=2))
    given = {"detector": "tiny", "epochs": 1, "checkpoint_minutes": 0}
    train_bundle(data, tmp_path / "auto", resolve_options(given | {"pcir_weight": "auto"}))
    bundle = open_bundle(tmp_path / "auto")
    weight, sweep = map(bundle.metadata.options.get, ("pcir_weight", "weight_selection"))
    assert [(t["weight"], *t["auroc"]) for t in sweep["trials"]] == [
        (w, *"abc") for w in WEIGHT_GRID
    ]
    assert weight == max(sweep["trials"], key=lambda trial: trial["mean"])["weight"]
    assert f"Chose {weight:g} by left-out-auroc." in caplog.text
    assert [path.name for path in (tmp_path / "auto.run").iterdir()] == ["tensorboard"]
    direct = train_bundle(
        data, tmp_path / "direct", resolve_options(given | {"pcir_weight": weight})
    )
    assert direct.model == bundle.model


@pytest.mark.system
@pytest.mark.parametrize("processes", [1, 2])
def test_a_killed_command_resumes_to_the_same_model(synthetic_manifest, small, tmp_path, processes):
    options = small | {"detector": "stfpm", "epochs": 3, "processes": processes}
    unbroken = finish(command(synthetic_manifest, tmp_path / "unbroken", **options))
    assert unbroken.returncode == 0, unbroken.stderr
    assert unbroken.stderr.count("Wrote") == unbroken.stderr.count("Epoch 1 of") == 1

    arguments = command(synthetic_manifest, tmp_path / "out", checkpoint_minutes=0, **options)
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as victim:
        while victim.poll() is None and not any(tmp_path.glob("out.run/*-model.pcir-checkpoint")):
            time.sleep(0.02)
        victim.terminate()
    assert victim.returncode == -signal.SIGTERM
    resumed = finish(arguments)
    assert "Resuming after step" in resumed.stderr
    assert open_bundle(tmp_path / "out").model == open_bundle(tmp_path / "unbroken").model


@pytest.mark.system
def test_processes_that_a_launcher_started_write_one_bundle(synthetic_manifest, small, tmp_path):
    """Two machines as torchrun sets them up, with no disk in common."""
    listener = socket.create_server(("127.0.0.1", 0))
    store = torch.distributed.TCPStore(
        *listener.getsockname(), is_master=True, master_listen_fd=listener.detach()
    )
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }

    def machine(rank):
        return finish(command(synthetic_manifest, tmp_path / rank, **small), RANK=rank, **shared)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(machine, "01")
    assert (first.returncode, second.returncode, second.stderr) == (0, 0, ""), first.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "0.run"]
    assert open_bundle(tmp_path / "0").metadata.options["processes"] == 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("detector", DETECTORS)
def test_every_detector_trains_on_cuda(synthetic_manifest, small, tmp_path, detector):
    out = train(
        synthetic_manifest, tmp_path / "out", **small | {"device": "cuda", "detector": detector}
    )
    assert open_bundle(out).metadata.options["precision"] in ("bf16", "fp16")


def test_a_run_that_release_0_1_0_began_is_resumed(tmp_path, caplog):
    caplog.set_level(logging.INFO, "pcir_training")
    inputs.unpack("0.1.0", tmp_path)
    (tmp_path / "checkpoint").rename(tmp_path / "out.run")
    released = open_bundle(tmp_path / "region-knn")
    given = released.metadata.options | {"input_size": None}
    given["weights"] = inputs.write_backbone_weights(tmp_path / "backbone.safetensors")
    resumed = train(inputs.write_labelled(tmp_path), tmp_path / "out", **given)
    assert "Resuming after step 1 of 3." in caplog.text
    now, then = (safetensors.torch.load(b.read(WEIGHTS)) for b in (open_bundle(resumed), released))
    torch.testing.assert_close(now["projection"], then["projection"], rtol=0, atol=2e-4)


def test_a_frame_of_classes_trains_with_its_name_and_its_scale(
    synthetic_manifest, monkeypatch, tmp_path
):
    tiny.register(monkeypatch)
    rows = list(open_data(synthetic_manifest))
    frame = pandas.DataFrame(
        {"path": str(row.image), "label": "carcinoid" if row.label else "mucosa", "mpp": 0.5}
        for row in rows
    )
    given = {"detector": "tiny", "input_size": 32, "max_patches": 64, "normal": "mucosa"}
    with pytest.raises(InputError, match=r"--mpp is 1, but DATA records 0\.5"):
        train(frame, tmp_path / "out", mpp=1, **given)
    train(frame, tmp_path / "out", name="Colon v2", keep_patches=3, **given)
    metadata = open_bundle(tmp_path / "out").metadata
    assert NEIGHBOURS in metadata.files
    assert (metadata.name, metadata.data.anomalous) == ("Colon v2", sum(r.label for r in rows))
    assert metadata.mpp == pytest.approx(0.5 * metadata.patch_size / 32)
    assert metadata.created


@pytest.mark.parametrize("workers", [0, 1])
def test_slides_are_tiled_at_the_scale_that_the_bundle_records(monkeypatch, tmp_path, workers):
    tiny.register(monkeypatch)
    for seed in range(4):
        pieces = {(96, 48): pyramids.tissue(4, 6, seed=seed)}
        pyramids.write_pyramid(tmp_path / "slides" / f"{seed}.tiff", (400, 300), pieces)
    given = {"detector": "tiny", "input_size": 32, "tile_size": 48, "workers": workers}
    with pytest.raises(InputError, match=r"never assumed to be normal.*--all-normal"):
        train(tmp_path / "slides", tmp_path / "out", **given)
    metadata = open_bundle(
        train(tmp_path / "slides", tmp_path / "out", icc="srgb", all_normal=True, **given)
    ).metadata
    assert (metadata.mpp, metadata.patch_size, metadata.icc) == (1.5, 48, "srgb")
    (counts,) = metadata.data.sites.values()
    assert (counts.slides, counts.fitted, counts.held_out) == (4, 72, 24)


@pytest.mark.system
def test_a_folder_of_slides_and_their_diagnoses_give_a_verdict_by_slide(tmp_path):
    def write(folder, name, seed, tumour):
        lesion = ((1, 1), (1, 2), (2, 1), (2, 2)) if tumour else ()
        pieces = {(48, 48): pyramids.tissue(4, 4, anomalous=lesion, seed=seed)}
        pyramids.write_pyramid(tmp_path / folder / f"{name}.tiff", (300, 300), pieces)
        return {"slide_id": name, "label": "tumour" if tumour else "normal"}

    table = pandas.DataFrame(write("archive", f"s{n}", n, n >= 29) for n in range(41))
    given = {"slide_folder": tmp_path / "archive", "tile_size": 48, "pcir_weight": 0}
    model = train(table, tmp_path / "model", tissue="Synthetic tissue", **given)
    assert (model.check.unit, model.check.at_chance) == ("slides", False)
    assert "tiles of 7 slides diagnosed as anomalous" in model.metadata.learnt_from
    assert model.metadata.terms["head"] > 0
    assert "Synthetic tissue" in (model / "MODEL_CARD.md").read_text()

    for name, tumour in (("clear", False), ("lesion", True)):
        write("today", name, 100, tumour)
    pcir.score_slides(model, tmp_path / "today", tmp_path / "results")
    worklist = pandas.read_csv(tmp_path / "results" / "worklist.csv")
    assert worklist.is_anomaly.tolist() == [True, False]
    assert "lesion" in worklist.path[0]


def test_the_result_is_the_path_and_has_the_figures_and_added_sites_are_kept(
    synthetic_manifest, monkeypatch, tmp_path
):
    tiny.register(monkeypatch)
    out, given = tmp_path / "out", {"detector": "tiny", "input_size": 32, "epochs": 1}
    result = train(synthetic_manifest, out, **given)
    assert result == out
    assert (result / "bundle.json").is_file()
    assert (result.auroc, result.counts.anomalous) == (open_bundle(out).metadata.check.auroc, 48)

    normals = [str(row.image) for row in open_data(synthetic_manifest) if not row.label]
    pcir.calibrate(result, pandas.DataFrame({"path": normals}), out, site="new", force=True)
    with pytest.raises(InputError, match=r"calibrated for new.*--force"):
        train(synthetic_manifest, out, **given)
    assert "new" in open_bundle(out).calibration.sites
    assert (
        "new"
        not in open_bundle(train(synthetic_manifest, out, force=True, **given)).calibration.sites
    )


class FailingStore:
    def read(self):
        raise ReadFailure("The store does not answer.")


def test_a_failing_store_stops_the_run_and_a_strip_is_only_skipped(monkeypatch, tmp_path, caplog):
    tiny.register(monkeypatch)
    rows, options = tiny.rows(slides=12), resolve_options({"detector": "tiny"})
    strip = replace(rows[0], path="edge.png", image=rows[0].image[:6])
    bundle = train_bundle(tiny.dataset([strip, *rows]), tmp_path / "kept", options)
    assert bundle.metadata.data.unreadable == 1
    assert "Skipped edge.png: the image is 32×6 pixels: a strip" in caplog.text
    with pytest.raises(ReadFailure):
        train_bundle(
            tiny.dataset([*rows, replace(strip, image=FailingStore())]), tmp_path / "out", options
        )
    assert not (tmp_path / "out").exists()


def test_one_patients_slides_set_no_slide_threshold_and_flatter_the_check(monkeypatch, tmp_path):
    tiny.register(monkeypatch)
    scored = []
    monkeypatch.setattr(finishing, "whole_slide_scores", lambda _, rows: scored.extend(rows) or {})
    one = {"patient": "only", "position": (0, 0), "slide_label": False}
    rows = [replace(row, **one) for row in tiny.rows("a", slides=20)]
    rows += [replace(r, slide=f"t{r.slide}") for r in tiny.rows("a", normal=0, anomalous=4)]
    options = resolve_options({"detector": "tiny"})
    check = train_bundle(tiny.dataset(rows), tmp_path / "out", options).metadata.check
    assert "slides that it learnt from" in check.message
    assert scored == []
