"""Whole runs, from Python and from the command line."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import timm
import torch

import pcir
from pcir.bundle import WEIGHTS, open_bundle
from pcir.errors import InputError
from pcir_training import train
from pcir_training.detectors import DETECTORS
from pcir_training.options import resolve_options
from pcir_training.pipeline import train_bundle
from pcir_training.selection import GRID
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
    bundle, synthetic_manifest, small, tmp_path
):
    assert open_bundle(train(synthetic_manifest, tmp_path / "a", **small)).model == bundle.model
    other = train(synthetic_manifest, tmp_path / "b", seed=1, **small)
    assert open_bundle(other).model != bundle.model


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
        ({"processes": 3}, "shared between 3 processes"),
    ],
)
def test_what_cannot_work_is_refused_before_the_data_is_read(monkeypatch, tmp_path, given, message):
    tiny.register(monkeypatch)
    options = resolve_options({"detector": "tiny", **given})
    with pytest.raises(InputError, match=message):
        train_bundle(tiny.dataset(None), tmp_path / "out", options)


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
    assert [(t["weight"], *t["auroc"]) for t in sweep["trials"]] == [(w, *"abc") for w in GRID]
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
