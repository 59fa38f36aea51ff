import shutil

import pytest

from tests.release.inputs import STORED, write_labelled


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The files that the release wrote, unpacked. Tests only read them."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("release") / "stored")
    shutil.unpack_archive(folder / "models.tar.xz", folder, filter="data")
    return folder


@pytest.fixture
def stored(released, tmp_path):
    """A copy of those files, which a test may change."""
    return shutil.copytree(released, tmp_path / "stored")


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("labelled"))
