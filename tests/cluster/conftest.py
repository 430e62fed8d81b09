import os

import pytest

from tests.support.database import VARIABLE, new_schema


@pytest.fixture
def database():
    if VARIABLE not in os.environ:
        pytest.skip("`make test-postgres` runs it")
    return new_schema(os.environ[VARIABLE])


@pytest.fixture
async def pair(start_node, database):
    return [await start_node(database=database) for _ in range(2)]
