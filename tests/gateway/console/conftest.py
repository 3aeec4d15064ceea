"""A running gateway with a key for each role, and visitors to its console."""

import pytest

from tests.support.visitor import Visitor


@pytest.fixture
async def keys(gateway):
    await gateway.start()
    return await gateway.keys_by_role()


@pytest.fixture
async def visitor(gateway):
    visitors = []

    async def new(key=None):
        visitors.append(visitor := Visitor(gateway.url))
        if key:
            await visitor.sign_in(key)
        return visitor

    yield new
    for each in visitors:
        await each.http.close()
