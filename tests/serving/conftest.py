import pytest

import pcir
from pcir.data import open_data
from pcir.imaging.decode import read_image
from tests.serving.calls import in_thread


@pytest.fixture(scope="session")
def scorer(toy_bundle):
    return pcir.load(toy_bundle, threads=1)


@pytest.fixture(scope="session")
def normals(synthetic_manifest):
    """One hospital's normal patches, slide by slide."""
    rows = open_data(synthetic_manifest)
    return [read_image(row.image) for row in rows if row.site == "synthetic-a" and not row.label]


@pytest.fixture(scope="module")
def client(toy_bundle):
    """Of a server with the default settings. Tests share it, so each uses sites of its own."""
    with in_thread(toy_bundle) as (_, client):
        yield client
