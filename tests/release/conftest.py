import pytest

from tests.release.inputs import RELEASES, unpack, write_labelled


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The files that the first release wrote. Tests only read them."""
    return unpack("0.1.0", tmp_path_factory.mktemp("release") / "stored")


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    """A copy of each release's files, which a test may change."""
    return unpack(release, tmp_path / "stored")


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("labelled"))
