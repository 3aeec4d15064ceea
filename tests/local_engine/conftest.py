import pytest

from tests.support.engine import load


@pytest.fixture(scope="session")
def real(model_folder):
    return load(model_folder)
