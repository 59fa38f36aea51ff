import inspect
import subprocess
import sys
from dataclasses import dataclass

import pytest

import pcir
from pcir.data import Dataset, Row, open_data
from pcir.imaging.decode import ReadFailure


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
    def stamp(self):
        return "there"

    def read(self):
        raise ReadFailure("s3://lab/a.png: the connection was reset")


@pytest.mark.parametrize("call", ["score", "evaluate", "compare", "calibrate", "export"])
def test_a_store_that_fails_midway_stops_the_call(
    call, toy_bundle, synthetic_manifest, tmp_path, monkeypatch
):
    rows = list(open_data(synthetic_manifest))[:60]
    rows.insert(30, Row("a.png", Unreachable(), rows[0].site, label=False))
    for opener in ("open_data",):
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
