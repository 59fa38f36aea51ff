import inspect
import subprocess
import sys
from dataclasses import dataclass

import pandas as pd
import pytest

import pcir
from pcir.data import Dataset, Row, open_data
from pcir.imaging.decode import ReadFailure
from tests.models.slides.pyramids import tissue, write_pyramid


def test_every_public_name_is_there_and_documented():
    for name in pcir.__all__:
        assert inspect.getdoc(getattr(pcir, name)), name
    assert pcir.Client is pcir.client.Client


def test_a_model_is_used_without_torch_or_pandas(toy_bundle, synthetic_manifest, tmp_path):
    script = """
import sys, pcir
assert not {"httpx", "pyarrow", "matplotlib", "onnxruntime", "ray"} & set(sys.modules)
model, data, out = sys.argv[1:]
calibrated = pcir.calibrate(model, data, out, max_patches=20)
print(calibrated, pcir.inspect(calibrated), pcir.evaluate(calibrated, data))
print(pcir.score(calibrated, data, out + ".csv"))
assert not {"torch", "pandas", "sklearn", "matplotlib", "bentoml"} & set(sys.modules)
"""
    arguments = [toy_bundle, synthetic_manifest, tmp_path / "out"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)


@dataclass(frozen=True)
class Unreachable:
    def fingerprint(self):
        return "there"

    def read(self):
        raise ReadFailure("s3://lab/a.png: the connection was reset")


@pytest.mark.parametrize("call", ["score", "evaluate", "compare", "calibrate", "export"])
def test_a_store_that_fails_midway_stops_the_call(
    call, toy_bundle, synthetic_manifest, tmp_path, monkeypatch
):
    rows = list(open_data(synthetic_manifest))[:60]
    rows.insert(30, Row("a.png", Unreachable(), rows[0].site, label=False))
    for opener in ("open_data", "open_patches"):
        monkeypatch.setattr(pcir.api, opener, lambda *_, **__: Dataset("", lambda: iter(rows)))
    arguments = {"evaluate": ["data"], "compare": [toy_bundle, "data"]}
    with pytest.raises(ReadFailure):
        getattr(pcir, call)(toy_bundle, *arguments.get(call, ["data", tmp_path / "out.csv"]))
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("call", ["calibrate", "export"])
def test_a_bundle_never_takes_the_place_of_its_data(call, toy_bundle, synthetic_manifest):
    for out in (synthetic_manifest, synthetic_manifest.parent):
        with pytest.raises(pcir.InputError, match="is not a bundle"):
            getattr(pcir, call)(toy_bundle, synthetic_manifest, out)


def test_slides_calibrate_and_are_ranked_as_the_worklist_ranks_them(toy_bundle, tmp_path):
    lesion = ((1, 1), (1, 2), (2, 1), (2, 2))
    pieces = [{(48, 48): tissue(4, 5, seed=n, anomalous=lesion * (n > 1))} for n in range(4)]
    paths = [write_pyramid(tmp_path / f"{n}.tiff", (340, 300), p) for n, p in enumerate(pieces)]
    columns = {"path": list(map(str, paths)), "slide": list("abcd"), "patient": list("pqrr")}
    slides = pd.DataFrame(columns).assign(site="delft", label=["normal"] * 2 + ["tumor"] * 2)

    model = pcir.calibrate(toy_bundle, slides, tmp_path / "model")
    assert (model.sites["delft"].patches, model.sites["delft"].slides) == (40, 2)
    evaluation = pcir.evaluate(model, slides)
    assert (evaluation.overall.normal, evaluation.overall.unlabelled) == (40, 40)
    assert (evaluation.overall.slides.anomalous, evaluation.overall.patients.anomalous) == (2, 1)
    entries = pcir.score_slides(model, slides, tmp_path / "out").entries
    assert all(entry.p_value for entry in entries)
    assert {case.slide: case.score for case in evaluation.slides} == pytest.approx(
        {entry.slide: entry.slide_score for entry in entries}, abs=1e-4
    )
    assert evaluation.overall.slides.sensitivity is None
    assert "needs 19 of its normal slides, and the model is calibrated on 2" in str(evaluation)
