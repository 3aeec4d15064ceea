import pytest

from tests.support.prometheus import TOKEN


@pytest.fixture(autouse=True)
def with_a_token(isolated, monkeypatch):
    monkeypatch.setenv("TALLYGATE_METRICS_TOKEN", TOKEN)
