import pytest

from tests.serving.postgres import running_postgres


@pytest.fixture(scope="package")
def postgres():
    with running_postgres() as postgres:
        yield postgres


@pytest.fixture(
    params=[
        "sqlite",
        *(pytest.param(kind, marks=pytest.mark.system) for kind in ("UTF8", "LATIN1", "SQL_ASCII")),
    ]
)
def state(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path)
    return request.getfixturevalue("postgres").create_database("state", request.param)
