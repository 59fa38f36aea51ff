import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from pcir.imaging.synthetic import write_synthetic
from tests.toy import SIDE, write_toy_bundle

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """Servers that a test starts neither read nor change the state of the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PCIR_TEST_DATA")
    if not folder:
        pytest.skip("PCIR_TEST_DATA does not name a folder of real tissue")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def synthetic_manifest(tmp_path_factory):
    """Two hospitals of 24 slides, each with 8 normal patches and an anomalous one."""
    manifest = tmp_path_factory.mktemp("synthetic") / "train.csv"
    hospitals = ["synthetic-a", "synthetic-b"]
    return write_synthetic(manifest, hospitals, slides=24, normal=8, anomalous=1, side=SIDE)


@pytest.fixture(scope="session")
def toy_bundle(tmp_path_factory, synthetic_manifest):
    return write_toy_bundle(tmp_path_factory.mktemp("toy") / "bundle", synthetic_manifest)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """The distribution, built through its source archive."""
    folder = tmp_path_factory.mktemp("wheel")
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "uv", "build", "-q", "-o", folder, root], check=True)
    return next(folder.glob("*.whl"))
