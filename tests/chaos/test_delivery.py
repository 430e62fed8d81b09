import pytest

from tests.chaos.delivery import run


@pytest.mark.sqlite_only
async def test_nothing_acknowledged_is_lost_to_kills_and_cuts(tmp_path):
    faults, deliveries = await run(tmp_path, kills=5, seed=3)
    assert faults == []
    assert deliveries > 50
