import pytest


@pytest.fixture(autouse=True)
async def started(gateway, vendors):
    await gateway.start()
