from tests.chaos.federation import run


async def test_three_systems_lose_and_repeat_nothing_through_kills_and_cuts():
    assert await run(seed=3, faults=5) > 0
