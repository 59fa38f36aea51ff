import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PCIR_TEST_DATA")
    if not folder:
        pytest.skip("PCIR_TEST_DATA does not name a folder of real tissue")
    return Path(folder).resolve()
