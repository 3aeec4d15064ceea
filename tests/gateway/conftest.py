import pytest

from tests.support.tiny_model import write_tiny_model


@pytest.fixture
def tiny(gateway, tmp_path):
    """A gateway whose `local` is a small random model that never ends an answer by itself."""
    write_tiny_model(tmp_path / "tiny", max_position_embeddings=100_000)
    gateway.config["providers"]["local"] = {"model": "tiny", "threads": 1, "max_active": 2}
    return gateway
