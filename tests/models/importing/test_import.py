"""Graphs that pcir did not train: small ones built by hand, anomalib's exports and a timm model."""

import os
import random
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import pcir
from pcir.data import open_data
from pcir.imaging.decode import read_image
from pcir.imaging.synthetic import write_synthetic
from pcir.importing import import_model
from pcir.runtimes.onnx import import_onnxruntime
from tests import commands
from tests.models.slides.pyramids import tissue, write_pyramid
from tests.serving.calls import in_thread
from tests.toy import SIDE

HOSPITALS = ["synthetic-a", "synthetic-b"]
IMAGENET = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# The second class's logit is minus the mean pixel, so that crowded nuclei score high.
CLASSIFIER = """
    lines = ReduceMean<axes = [3], keepdims = 0>(image)
    pooled = ReduceMean<axes = [2], keepdims = 0>(lines)
    score = MatMul(pooled, weights)"""


def write_graph(
    path, given="float[N, 3, H, W]", taken="float[N, 2] score", nodes=CLASSIFIER, **save
):
    graph = parser.parse_graph(f"own ({given} image) => ({taken}) {{{nodes}}}")
    constants = {"weights": np.tile([[1, -1]], (3, 1)), "zero": 0, "one": 1}
    constants |= {"kernel": np.eye(3)[..., None, None]} if "kernel" in nodes else {}
    for name, value in constants.items():
        graph.initializer.append(numpy_helper.from_array(np.float32(value), name))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("lab", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path, **save)
    return path


@pytest.fixture(scope="module")
def other_patches(tmp_path_factory):
    manifest = tmp_path_factory.mktemp("other") / "other.csv"
    write_synthetic(manifest, HOSPITALS[:1], slides=80, normal=4, anomalous=0, side=SIDE, seed=7)
    rows = list(open_data(manifest))
    return np.stack([read_image(row.image) for row in rows])


def own_scores(graph, images, output):
    session = import_onnxruntime().InferenceSession(graph)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run([output], {name: image[None]})[0] for image in images])


def scores(bundle, pixels):
    return [result.score for result in pcir.load(bundle, force=True).score(pixels)]


def planes(pixels):
    return np.float32(pixels).transpose(0, 3, 1, 2)


@pytest.fixture(scope="module")
def imported(tmp_path_factory, synthetic_manifest):
    graph = write_graph(tmp_path_factory.mktemp("own") / "own.onnx")
    out = graph.with_name("bundle")
    return import_model(graph, synthetic_manifest, out, scaling="0-1", class_index=1, mpp=1)


def test_the_bundle_is_calibrated_by_site_and_checked(imported, other_patches):
    assert list(imported.details["sites"]) == HOSPITALS
    assert imported.details["check"]["auroc"] > 0.7
    assert "imported from own.onnx" in imported.card
    results = pcir.load(imported).score(other_patches, HOSPITALS[0])
    assert 0.02 <= np.mean([result.is_anomaly for result in results]) <= 0.09


def test_evaluation_does_not_take_its_sites_for_training_sites(imported, synthetic_manifest):
    assert not pcir.evaluate(imported, synthetic_manifest).may_be_fitted


def test_a_threshold_from_few_slides_states_the_rate_that_it_can_promise(tmp_path, caplog):
    few = write_synthetic(tmp_path / "few.csv", HOSPITALS[:1], slides=3, normal=10, side=SIDE)
    graph = write_graph(tmp_path / "own.onnx")
    bundle = import_model(graph, few, tmp_path / "out", scaling="0-1", class_index=1)
    assert bundle.details["sites"][HOSPITALS[0]]["highest_rate"] == pytest.approx(0.05 + 1 / 4)
    assert "| 30% |" in bundle.card
    assert "up to 25 points above" in caplog.text
    assert "This model is unchecked" in caplog.text


def test_only_enough_slides_diagnosed_as_normal_are_scored_in_full(tmp_path):
    (slides := tmp_path / "slides").mkdir()
    for number in range(5):
        write_pyramid(slides / f"{number}.tiff", (400, 300 + number), {(96, 48): tissue(4, 6)})
    given = {"scaling": "0-1", "class_index": 1, "mpp": 1, "tile_size": SIDE, "all_normal": True}
    graph = write_graph(tmp_path / "own.onnx")
    bundle = import_model(graph, slides, tmp_path / "out", false_alarm_rate=0.5, **given)
    assert bundle.details["sites"]["default"]["whole_slides"] == 3


def test_it_scores_slides_compares_and_finds_drift(
    imported, toy_bundle, synthetic_manifest, tmp_path
):
    slide = write_pyramid(tmp_path / "slide.tiff", (400, 300), {(96, 48): tissue(4, 6)})
    (entry,) = pcir.score_slides(imported, slide, tmp_path / "results").entries
    assert np.isfinite(entry.slide_score)
    assert "AUROC" in str(pcir.compare(toy_bundle, imported, synthetic_manifest))
    same = write_synthetic(
        tmp_path / "a.csv", HOSPITALS[:1], slides=24, normal=8, side=SIDE, seed=9
    )
    pale = write_synthetic(tmp_path / "c.csv", ["synthetic-c"], slides=24, normal=8, side=SIDE)
    states = [
        pcir.score(imported, data, tmp_path / f"{data.stem}.parquet", site=site)
        .sites[site]
        .drift.state
        for data, site in ((same, HOSPITALS[0]), (pale, HOSPITALS[0]))
    ]
    assert states == ["stable", "drift"]


def test_it_serves_shadows_and_quantises(imported, synthetic_manifest, other_patches, tmp_path):
    nodes = f"maps = Conv(image, kernel) {CLASSIFIER.replace('image', 'maps')}"
    given = {"scaling": "0-1", "class_index": 1, "mpp": 1}
    graph = write_graph(tmp_path / "batched.onnx", nodes=nodes)
    batched = import_model(graph, synthetic_manifest, tmp_path / "batched", **given)
    int8 = pcir.export(batched, synthetic_manifest, tmp_path / "int8")
    assert int8.details["precision"] == "int8"
    graph = write_graph(tmp_path / "single.onnx", "float[1, 3, H, W]", nodes=nodes)
    single = import_model(graph, synthetic_manifest, tmp_path / "single", **given)
    with pytest.raises(pcir.InputError, match="imported with a fixed batch size"):
        pcir.export(single, synthetic_manifest, tmp_path / "refused")

    slide = write_pyramid(tmp_path / "slide.tiff", (400, 300), {(96, 48): tissue(4, 6)})
    (local,) = pcir.score_slides(imported, slide, tmp_path / "results", site=HOSPITALS[0]).entries
    pixels = list(other_patches[:4])
    with (
        in_thread(os.fspath(imported), shadow=os.fspath(int8)) as (server, _),
        pcir.Client(server.url) as client,
    ):
        served = [result.score for result in client.score(pixels, site=HOSPITALS[0])]
        assert served == pytest.approx(scores(imported, pixels))
        job = client.wait_for_job(client.submit_job(slide, site=HOSPITALS[0]))
        assert client.job_slides(job)[0]["slide_score"] == pytest.approx(local.slide_score, 1e-3)
        assert client.switch_to_shadow()["revision"] == int8.revision


def test_what_needs_an_embedding_says_so(imported, other_patches, synthetic_manifest, tmp_path):
    with pytest.raises(pcir.InputError, match="embedding"):
        pcir.load(imported).embed(other_patches[:1])
    with pytest.raises(pcir.InputError, match="embedding"):
        pcir.explain(imported, other_patches[:1])
    with pytest.raises(pcir.InputError, match="Add --embedding"):
        import_model("own.onnx", synthetic_manifest, tmp_path / "out", keep_patches=5)


def test_an_embedding_finds_the_nearest_normals(synthetic_manifest, other_patches, tmp_path):
    graph = write_graph(tmp_path / "own.onnx", taken="float[N, 2] score, float[N, 3] pooled")
    given = {"scaling": "0-255", "output": "score", "class_index": 1, "embedding": "pooled"}
    bundle = import_model(graph, synthetic_manifest, tmp_path / "out", keep_patches=9, **given)
    found = pcir.load(bundle).embed(other_patches[:2])
    np.testing.assert_allclose(found, other_patches[:2].mean(axis=(1, 2)), rtol=1e-5)
    assert len(pcir.explain(bundle, other_patches[:1])[0].neighbours) == 3


MIXING = f"{CLASSIFIER.replace('score', 'each')}\n score = ReduceMean<axes = [0]>(each)"
BYTES = f"""f = Cast<to = 1>(image)
    planes = Transpose<perm = [0, 3, 1, 2]>(f) {CLASSIFIER.replace("image", "planes")}"""
BRANCHING = """
    lines = ReduceMean<axes = [3], keepdims = 0>(image)
    pooled = ReduceMean<axes = [2], keepdims = 0>(lines)
    always = Less(zero, one)
    score = If<then_branch = a () => (float[N, 2] x) { x = MatMul(pooled, weights) },
               else_branch = b () => (float[N, 2] y) { y = MatMul(pooled, weights) }>(always)"""


@pytest.mark.parametrize(
    ("graph", "scaling", "prepare"),
    [
        ({}, "imagenet", lambda x: planes((x / np.float32(255) - IMAGENET[0]) / IMAGENET[1])),
        ({"given": f"float[1, 3, {SIDE}, {SIDE}]"}, "0.5/0.5", lambda x: planes(x) / 127.5 - 1),
        ({"nodes": MIXING}, "0-1", lambda x: planes(x) / 255),
        ({"nodes": BRANCHING}, "0-1", lambda x: planes(x) / 255),
        ({"given": "uint8[N, H, W, 3]", "nodes": BYTES}, None, lambda x: x),
        ({"save_as_external_data": True, "size_threshold": 0}, "0-255", planes),
    ],
    ids=["imagenet", "batch of one", "mixes a batch", "branches", "bytes", "weights beside it"],
)
def test_scores_are_the_graphs_own(
    graph, scaling, prepare, synthetic_manifest, other_patches, tmp_path
):
    path, out, pixels = (
        write_graph(tmp_path / "own.onnx", **graph),
        tmp_path / "out",
        other_patches[:20],
    )
    import_model(path, synthetic_manifest, out, scaling=scaling, class_index=1, max_patches=20)
    expected = own_scores(path, prepare(pixels), "score")[:, 1]
    assert scores(out, pixels) == pytest.approx(expected.tolist(), rel=1e-6, abs=1e-5)


VERDICT = f"{CLASSIFIER.replace('score', 'raw')}\n score = Sign(raw)"
CLAMPED = f"{CLASSIFIER.replace('score', 'raw')}\n score = Clip(raw, zero, one)"
PICKED = f"{CLAMPED.replace('score', 'each')}\n score = ReduceMax<axes = [1]>(each)"
PROBABILITY = f"{CLASSIFIER.replace('score', 'raw')}\n score = Softmax(raw)"
SQUEEZED = f"{CLASSIFIER.replace('score', 'raw')}\n score = Squeeze(raw)"


@pytest.mark.parametrize(
    ("graph", "given", "message"),
    [
        ({}, {"scaling": None}, "Say how the graph's input is scaled"),
        ({}, {"scaling": "1,2/0"}, "Say how the graph's input is scaled"),
        ({}, {"class_index": None}, "2 values for each image.*--class, from 0 to 1"),
        ({}, {"class_index": 2}, "--class, from 0 to 1"),
        ({}, {"output": "logits"}, "are score. Name the score with --output"),
        ({"taken": "float[N, 2] score, float[N, 3] pooled"}, {}, "are score, pooled. Name"),
        ({"given": "float[N, 3, 32, 64]"}, {}, "square RGB images"),
        ({"nodes": CLAMPED}, {"class_index": 0}, "clamps its scores.*post_processor=False"),
        ({"nodes": PICKED}, {"class_index": 0, "scaling": "0/4"}, "clamps its scores"),
        ({"nodes": PROBABILITY}, {"scaling": "0.9/0.05"}, "score exactly 1.*raw score"),
        (
            {"given": "float[1, 3, H, W]", "taken": "float[2] score", "nodes": SQUEEZED},
            {"class_index": None},
            "2 values for each image",
        ),
        ({"nodes": "score = lab.Magic(image)"}, {}, "no custom operators"),
        ({"nodes": VERDICT}, {}, "gives only a verdict"),
        ({}, {"mpp": -1}, "must be above 0"),
        ({}, {"false_alarm_rate": 2}, "between 0 and 1"),
    ],
)
def test_what_cannot_work_is_refused(graph, given, message, synthetic_manifest, tmp_path):
    path, usual = write_graph(tmp_path / "own.onnx", **graph), {"scaling": "0-1", "class_index": 1}
    with pytest.raises(pcir.InputError, match=message):
        import_model(path, synthetic_manifest, tmp_path / "out", **usual | given)
    assert not (tmp_path / "out").exists()


def test_a_floor_under_a_small_distance_is_no_clamp(synthetic_manifest, tmp_path):
    graph = write_graph(tmp_path / "g.onnx", nodes=PICKED.replace("zero, one", "zero"))
    assert import_model(graph, synthetic_manifest, tmp_path / "o", scaling="0/4", max_patches=20)


def test_a_probability_that_saturates_is_not_taken_for_clamped(synthetic_manifest, tmp_path):
    given = {"scaling": "0.7/0.02", "class_index": 1, "max_patches": 20}
    graph = write_graph(tmp_path / "g.onnx", nodes=PROBABILITY)
    import_model(graph, synthetic_manifest, tmp_path / "o", **given)
    assert scores(tmp_path / "o", np.zeros((1, SIDE, SIDE, 3), np.uint8)) == [1]


@pytest.mark.parametrize("place", ["../weights.bin", "{tmp_path}/weights.bin", "link.bin"])
def test_weights_outside_the_graphs_folder_are_refused(place, synthetic_manifest, tmp_path):
    saving = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
    model = onnx.load(write_graph(tmp_path / "own.onnx", **saving), load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = place.format(tmp_path=tmp_path)
    (folder := tmp_path / "inner").mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    (folder / "own.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(pcir.InputError, match="with its weights in its folder"):
        import_model(folder / "own.onnx", synthetic_manifest, tmp_path / "out")


@pytest.mark.parametrize(
    "spoil", [lambda data: b"", lambda data: data[:99], lambda data: b"PK\3\4"]
)
def test_a_damaged_graph_is_named(spoil, synthetic_manifest, tmp_path):
    path = write_graph(tmp_path / "own.onnx")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(pcir.InputError, match=r"own\.onnx"):
        import_model(path, synthetic_manifest, tmp_path / "out")


def test_the_training_split_sets_no_threshold_unless_it_is_named(synthetic_manifest, tmp_path):
    header, *lines = synthetic_manifest.read_text().splitlines()
    manifest = synthetic_manifest.with_name("import-splits.csv")
    manifest.write_text("\n".join([f"{header},split", *(f"{line},train" for line in lines)]))
    graph, given = write_graph(tmp_path / "own.onnx"), {"scaling": "0-1", "class_index": 1}
    with pytest.raises(pcir.InputError, match="no rows outside the training split"):
        import_model(graph, manifest, tmp_path / "out", **given)
    assert import_model(graph, manifest, tmp_path / "out", split="train", **given).details["sites"]


def test_patches_that_the_graph_has_memorised_are_refused(synthetic_manifest, tmp_path):
    rows = [row for row in open_data(synthetic_manifest) if row.site == HOSPITALS[1]]
    bank = planes([read_image(row.image) for row in rows])
    bank = (bank - bank.mean(axis=(2, 3), keepdims=True)).reshape(len(rows), -1)
    nodes = """flat = Flatten(image)
        likeness = MatMul(flat, bank)
        nearest = ReduceMax<axes = [1]>(likeness)
        score = Neg(nearest)"""
    model = onnx.load(
        path := write_graph(tmp_path / "own.onnx", taken="float[N, 1] score", nodes=nodes)
    )
    model.graph.initializer.append(
        numpy_helper.from_array(bank.T / np.linalg.norm(bank, axis=1), "bank")
    )
    onnx.save(model, path)
    with pytest.raises(pcir.InputError, match=r"trained on the patches of synthetic-b.*--force"):
        import_model(path, synthetic_manifest, tmp_path / "out", scaling="0-1")
    assert import_model(path, synthetic_manifest, tmp_path / "out", scaling="0-1", force=True).model


def test_the_command_needs_no_torch(synthetic_manifest, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    flags = ["--out", tmp_path / "out", "--scaling", "0-1", "--class", 1, "--max-patches", 40]
    done = commands.pcir("import", write_graph(tmp_path / "own.onnx"), synthetic_manifest, *flags)
    assert "AUROC" in done.stderr
    assert pcir.inspect(tmp_path / "out").details["detector"] == "imported"


def anomalib_model(name, manifest, **given):
    """Fitted as anomalib's own loop does it, on patches that the manifest does not have."""
    import torch
    from anomalib import models

    random.seed(0)
    torch.manual_seed(0)  # These models draw their features, coresets and students at random.
    kind = getattr(models, name)
    small = {"backbone": "resnet18", "pre_processor": kind.configure_pre_processor((64, 64))}
    model = kind(**small, **given)
    if name != "Stfpm":  # Its student needs no training to give scores.
        images = torch.tensor(planes([read_image(row.image) for row in open_data(manifest)]) / 255)
        with torch.no_grad():
            model.model.train()(model.pre_processor(images))
            model.fit()
    return model


@pytest.fixture(scope="module")
def fitted_on(tmp_path_factory):
    manifest = tmp_path_factory.mktemp("fitted") / "fitted.csv"
    return write_synthetic(
        manifest, HOSPITALS[:1], slides=12, normal=2, anomalous=0, side=SIDE, seed=3
    )


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "size"), [("Stfpm", None), ("Patchcore", None), ("Padim", (SIDE, SIDE))]
)
def test_anomalibs_export_needs_no_option(
    name, size, fitted_on, synthetic_manifest, other_patches, tmp_path
):
    graph = anomalib_model(name, fitted_on, post_processor=False).to_onnx(tmp_path, input_size=size)
    bundle = import_model(graph, synthetic_manifest, tmp_path / "out")
    results = pcir.load(bundle, force=True).score(other_patches, HOSPITALS[0], heatmap=True)
    expected = own_scores(graph, planes(other_patches[:20]) / 255, "pred_score").ravel()
    assert [result.score for result in results][:20] == pytest.approx(expected, rel=1e-5, abs=1e-5)
    assert np.shape(results[0].heatmap) == (64, 64)
    if name != "Stfpm":
        with pytest.raises(pcir.InputError, match="seems to have been trained on"):
            import_model(graph, fitted_on, tmp_path / "refused")
    assert 0.02 <= np.mean([result.is_anomaly for result in results]) <= 0.09


@pytest.mark.system
def test_anomalibs_normalised_export_is_refused(fitted_on, synthetic_manifest, tmp_path):
    model = anomalib_model("Padim", fitted_on)
    model.post_processor.image_min.fill_(0)
    model.post_processor.image_max.fill_(10_000)  # So that no patch reaches the clamp.
    with pytest.raises(pcir.InputError, match="clamps its scores"):
        import_model(model.to_onnx(tmp_path), synthetic_manifest, tmp_path / "out")


@pytest.mark.system
def test_a_timm_classifier_with_a_batch_of_one(synthetic_manifest, other_patches, tmp_path):
    import timm
    import torch

    network = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=2).eval()
    torch.onnx.export(network, (torch.zeros(1, 3, SIDE, SIDE),), graph := tmp_path / "timm.onnx")
    given = {"scaling": "imagenet", "class_index": 1, "max_patches": 20}
    bundle, pixels = (
        import_model(graph, synthetic_manifest, tmp_path / "out", **given),
        other_patches[:20],
    )
    with torch.no_grad():
        expected = network(torch.tensor(planes((pixels / 255 - IMAGENET[0]) / IMAGENET[1])))[:, 1]
    assert scores(bundle, pixels) == pytest.approx(expected.tolist(), abs=1e-5)
