import pytest

from tests.support.harness import Harness


@pytest.fixture(autouse=True)
def real_processes(monkeypatch):
    monkeypatch.setattr(Harness, "forks", False)
