import pytest

from gateway.access.roles import Role


@pytest.fixture
def saved(gateway):
    """What the admin API says of each lever."""

    async def read():
        key = await gateway.new_key(role=Role.VIEWER)
        await gateway.settled()
        found = (await gateway.admin("GET /levers", key)).json["data"]
        return {each.pop("lever"): each for each in found}

    return read
