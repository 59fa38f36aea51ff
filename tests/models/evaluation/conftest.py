import pytest

import pcir
from pcir.imaging.synthetic import write_synthetic
from tests.toy import SIDE, write_toy_bundle


@pytest.fixture(scope="session")
def scorer(toy_bundle):
    return pcir.load(toy_bundle, threads=1)


@pytest.fixture(scope="session")
def other_bundle(synthetic_manifest, tmp_path_factory):
    return write_toy_bundle(tmp_path_factory.mktemp("toy") / "other", synthetic_manifest, seed=1)


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """Eight slides of a hospital that the toy has not seen."""
    manifest = tmp_path_factory.mktemp("labelled") / "labelled.csv"
    return write_synthetic(manifest, ["synthetic-c"], slides=8, normal=6, anomalous=3, side=SIDE)


@pytest.fixture
def frame(labelled):
    import pandas as pd

    table = pd.read_csv(labelled, dtype={"slide": str})
    return table.assign(path=[str(labelled.parent / path) for path in table.path])
