import shutil

import pytest

import pcir
from tests.models.batch.runs import write_manifest


@pytest.fixture(scope="session")
def scorer(toy_bundle):
    return pcir.load(toy_bundle, threads=1)


@pytest.fixture(scope="session")
def patches(synthetic_manifest):
    return sorted(synthetic_manifest.parent.rglob("*.png"))


@pytest.fixture
def manifest(tmp_path, patches):
    """600 rows, which make three chunks. Rows 1 to 3 are bad, and row 300 has a file of its own."""
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "cut.png").write_bytes(patches[0].read_bytes()[:200])
    shutil.copy(patches[0], folder / "own.png")
    paths = [patches[row % len(patches)] for row in range(600)]
    paths[:3] = ["cut.png", "missing.png", "."]
    paths[299] = "own.png"
    return write_manifest(folder / "manifest.csv", paths)
