"""Which runtime opens, and what is said of those that do not."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import pcir
from pcir.batch.provenance import recipe
from pcir.batch.ray import connect
from pcir.bundle import GRAPH, open_bundle, write_bundle
from pcir.bundle.metadata import Engine
from pcir.doctor import check_installation
from pcir.runtimes import open_runtime
from pcir.runtimes.onnx import CUDA_BATCH_SIZES, CpuRuntime, CudaRuntime, installed, open_session
from pcir.runtimes.tensorrt import ENGINE, check_target
from tests import commands
from tests.toy import SIDE

BUILT = Engine(gpu="Other GPU (compute capability 1.0)", tensorrt="11.1.0.106", max_batch=256)
PIXELS = np.random.default_rng(0).integers(0, 256, (150, SIDE, SIDE, 3), np.uint8)
cpu_build = pytest.mark.skipif(bool(installed("onnxruntime-gpu")), reason="needs the CPU build")


@pytest.fixture(scope="module")
def bundle(toy_bundle):
    return open_bundle(toy_bundle)


@pytest.fixture
def with_engine(bundle, tmp_path):
    metadata = bundle.metadata.model_copy(update={"engine": BUILT})
    contents = bundle.contents() | {ENGINE: b"built elsewhere"}
    return write_bundle(tmp_path / "my model", metadata, bundle.calibration, contents)


def agrees_from_two_threads(runtime, bundle):
    batches = [PIXELS, PIXELS[:1], PIXELS[::2], PIXELS[:65], PIXELS[:5]]
    with ThreadPoolExecutor(2) as pool:
        for batch, outputs in zip(batches, pool.map(runtime.run, batches), strict=True):
            for found, wanted in zip(outputs, open_runtime(bundle, "cpu").run(batch), strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-4)


def cpu_sessions(bundle):
    graph = bundle.read(GRAPH)
    return {size: open_session(graph, 1, "CPUExecutionProvider") for size in CUDA_BATCH_SIZES}


def test_each_cuda_session_is_warmed_up_and_sees_one_shape(bundle, monkeypatch):
    sessions, seen = cpu_sessions(bundle), []
    for size, session in sessions.items():

        def run(binding, size=size, real=session.run_with_iobinding):
            real(binding)
            seen.append((size, len(binding.copy_outputs_to_cpu()[0])))

        monkeypatch.setattr(session, "run_with_iobinding", run)
    runtime = CudaRuntime(sessions)
    warm_up = [(size, size) for size in CUDA_BATCH_SIZES]
    assert seen == warm_up
    agrees_from_two_threads(runtime, bundle)
    assert set(seen) == set(warm_up)


def test_a_session_that_opens_and_cannot_compute_stops_the_start(bundle, monkeypatch):
    def fail(binding):
        raise RuntimeError("libcudnn.so.9: cannot open shared object file")

    sessions = cpu_sessions(bundle)
    monkeypatch.setattr(sessions[1], "run_with_iobinding", fail)
    with pytest.raises(pcir.PcirError, match=r"libcudnn.*pip install"):
        CudaRuntime(sessions)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(bundle):
    if not (finding := next(f for f in check_installation() if f.name == "cuda")).usable:
        pytest.skip(finding.detail)
    assert open_runtime(bundle).name == "cuda"
    agrees_from_two_threads(open_runtime(bundle, "cuda"), bundle)


@cpu_build
def test_auto_says_what_it_chose(bundle, caplog):
    with caplog.at_level(logging.INFO):
        assert open_runtime(bundle).name == "cpu"
    assert caplog.messages == ["Runtime: cpu, as no GPU runtime is set up."]


def test_auto_passes_over_an_engine_that_cannot_run_and_says_why(with_engine, caplog):
    assert open_runtime(with_engine).name != "tensorrt"
    assert "The tensorrt runtime cannot start" in caplog.text


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        pytest.param("cuda", r'cuda runtime cannot start.*"\.\[gpu\]"', marks=cpu_build),
        ("tensorrt", "has no TensorRT engine.*pcir export .* --to tensorrt"),
        ("tpu", "no runtime .*auto, cpu, cuda, tensorrt"),
    ],
)
def test_a_runtime_that_was_asked_for_is_never_replaced(bundle, name, reason):
    with pytest.raises(pcir.PcirError, match=reason):
        open_runtime(bundle, name)


@pytest.mark.parametrize("name", ["cuda", "tensorrt"])
def test_int8_stays_on_the_cpu(bundle, name, caplog):
    metadata = bundle.metadata.model_copy(update={"precision": "int8", "engine": BUILT})
    quantised = replace(bundle, metadata=metadata)
    with pytest.raises(pcir.InputError, match="quantised for the CPU"):
        open_runtime(quantised, name)
    with caplog.at_level(logging.INFO):
        assert open_runtime(quantised).name == "cpu"
    assert caplog.messages == ["Runtime: cpu, as the graph is INT8."]


@pytest.mark.parametrize("here", [("This GPU", BUILT.tensorrt), (BUILT.gpu, "11.2.0.1")])
def test_an_engine_for_another_machine_is_refused_with_the_command(with_engine, here):
    check_target(with_engine, BUILT, BUILT.gpu, BUILT.tensorrt)
    with pytest.raises(pcir.BundleError) as raised:
        check_target(with_engine, BUILT, *here)
    path = f"'{with_engine.path}'"
    for part in (
        BUILT.gpu,
        BUILT.tensorrt,
        *here,
        f"pcir export {path} --to tensorrt --out {path}",
    ):
        assert part in str(raised.value)


def test_an_engine_survives_calibration_and_leaves_the_hash(
    bundle, with_engine, synthetic_manifest
):
    given = {"site": "synthetic-a", "max_patches": 40, "runtime": "cpu"}
    pcir.calibrate(with_engine.path, synthetic_manifest, with_engine.path, **given)
    after = open_bundle(with_engine.path)
    assert (after.read(ENGINE), after.metadata.engine) == (b"built elsewhere", BUILT)
    assert after.model == bundle.model


def test_a_batch_run_notices_a_rebuilt_engine(bundle, with_engine):
    def recipes(engine):
        contents = bundle.contents() | {ENGINE: engine}
        write_bundle(with_engine.path, with_engine.metadata, with_engine.calibration, contents)
        scorer = pcir.load(with_engine.path, runtime="cpu")
        return {name: recipe(scorer, name, heatmaps=False) for name in ("cpu", "tensorrt")}

    first, second = recipes(b"one build"), recipes(b"another")
    assert first["cpu"] == second["cpu"]
    assert first["tensorrt"] != second["tensorrt"]


def test_an_unknown_runtime_is_refused_before_a_cluster_is_joined():
    # The address is refused too, so that no fault here can start Ray.
    with pytest.raises(pcir.InputError, match='no runtime "tpu"'), connect("ray://x", "tpu"):
        pass


def test_a_graph_that_does_not_load_is_explained():
    with pytest.raises(pcir.BundleError, match="cannot load the graph"):
        CpuRuntime(b"not a graph")


def test_no_threads_is_refused(bundle):
    with pytest.raises(pcir.InputError, match="threads is 0"):
        open_runtime(bundle, threads=0)


def test_doctor_runs_a_graph_and_gives_fixes(bundle):
    findings = {f["name"]: f for f in json.loads(commands.pcir("doctor", "--json").stdout)}
    assert findings["cpu"]["usable"]
    assert findings.keys() >= {"train", "slides", "ray", "s3", "postgres"}
    if not installed("onnxruntime-gpu"):
        assert not findings["cuda"]["usable"]
        assert "pip install" in findings["cuda"]["detail"]
    cpu, _, tensorrt, *_ = check_installation(bundle.path)
    assert (cpu.usable, tensorrt.usable) == (True, False)
    assert "pcir export" in tensorrt.detail
