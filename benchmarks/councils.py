"""How quickly a council forms, and how often bidding fills it where first-come does not.

python -m benchmarks.councils [--agents 100] [--rounds 30] [--rosters 200]
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from map_sdk import Agent, connect
from map_sdk.councils import CouncilError
from tests.support.process import NodeProcess

CORE_ROLES = 8
_PATIENCE_SECONDS = 60

# For each agent, the roles whose required skill it has.
Roster = list[list[str]]
ROLES = [f"role{n}" for n in range(CORE_ROLES)]
_DECLARED = [{"role_name": role, "required_skills": [role]} for role in ROLES]


async def formation(folder: Path, count: int, rounds: int) -> list[float]:
    """Milliseconds from the call of `create` until its caller hears that the council is active."""
    chance, times = random.Random(1), []
    async with AsyncExitStack() as stack:
        convener = await stack.enter_async_context(connect(data=folder))
        template = await convener.councils.close((await convener.councils.create("Template")).council_id)
        skills = [skill for seat in template.core_roles for skill in seat.skills]
        for n in range(count):
            agent = await stack.enter_async_context(connect(data=folder, name=f"agent-{n}"))
            agent.on_message(_ignore)
            await agent.councils.volunteer(chance.sample(skills, 6))
        activations = await convener.subscribe(event_types=["council.activated"])
        for n in range(rounds):
            began = time.perf_counter()
            council = await convener.councils.create(f"Project {n}")
            await activations.next(_PATIENCE_SECONDS)
            times.append((time.perf_counter() - began) * 1000)
            await asyncio.sleep(0.2)  # The losers hear that they have lost.
            await convener.councils.close(council.council_id)
    return times


async def _ignore(message: object) -> None:
    pass


def random_roster(chance: random.Random) -> Roster:
    """From 8 to 12 agents: specialists with one or two roles, and generalists with three to six."""
    sizes = [
        chance.randint(1, 2) if chance.random() < 0.6 else chance.randint(3, 6) for _ in range(chance.randint(8, 12))
    ]
    return [chance.sample(ROLES, size) for size in sizes]


def can_be_filled(roster: Roster) -> bool:
    """By Hall's theorem, so that it owes nothing to the node's solver: any k roles need k agents between them."""
    masks = [sum(1 << ROLES.index(role) for role in roles) for roles in roster]
    return all(sum(bool(mask & wanted) for mask in masks) >= wanted.bit_count() for wanted in range(1 << len(ROLES)))


async def first_come(agents: Sequence[Agent], roster: Roster) -> bool:
    """Agents come in the roster's order, and each claims the first of its roles that is open."""
    councils, still_open = agents[0].councils, set(ROLES)
    council_id = (await councils.create("Roster", core_roles=_DECLARED)).council_id
    for agent, skills in zip(agents, roster, strict=False):
        if role := next((role for role in skills if role in still_open), None):
            await agent.councils.claim(council_id, role, capabilities=skills)
            still_open.remove(role)
    return (await councils.close(council_id)).activated_at is not None


async def bidding(agents: Sequence[Agent], roster: Roster, seconds: float = 1) -> bool:
    """Each agent bids for all of its roles. If a busy machine makes a bid late, it starts again with more time."""
    councils = agents[0].councils
    council_id = (await councils.create("Roster", core_roles=_DECLARED, bidding_seconds=seconds)).council_id

    async def bids_in_time(agent: Agent, role: str, skills: list[str]) -> bool:
        try:
            return (await agent.councils.claim(council_id, role, capabilities=skills)).status == "pending"
        except CouncilError:
            return False

    members = zip(agents, roster, strict=False)
    in_time = await asyncio.gather(*(bids_in_time(agent, role, skills) for agent, skills in members for role in skills))
    while (await councils.get(council_id)).bidding_until:
        await asyncio.sleep(0.1)
    filled = (await councils.close(council_id)).activated_at is not None
    return filled if all(in_time) else await bidding(agents, roster, 2 * seconds)


async def compare(folder: Path, count: int) -> None:
    chance = random.Random(1)
    rosters = [random_roster(chance) for _ in range(count)]
    possible = sum(map(can_be_filled, rosters))
    print(f"{count} random rosters for {CORE_ROLES} core roles; {possible} of them can fill all")
    async with AsyncExitStack() as stack:
        agents = [await stack.enter_async_context(connect(data=folder, name=f"member-{n}")) for n in range(12)]
        for agent in agents:
            agent.on_message(_ignore)
        for name, fill in (("first-come", first_come), ("bidding", bidding)):
            filled = 0
            for start in range(0, count, 20):
                filled += sum(await asyncio.gather(*(fill(agents, roster) for roster in rosters[start : start + 20])))
            print(f"  {name:<10}  filled {filled} ({filled / max(possible, 1):.0%} of those)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--rosters", type=int, default=200)
    wanted = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, NodeProcess(Path(scratch, "node")) as node:
        times = asyncio.run(formation(node.folder, wanted.agents, wanted.rounds))
        print(
            f"Creation to active, {wanted.agents} agents contending for {CORE_ROLES} seats, {wanted.rounds} councils:"
            f" median {statistics.median(times):.0f} ms, first {times[0]:.0f} ms, slowest {max(times):.0f} ms"
        )
        if wanted.rosters:
            asyncio.run(compare(node.folder, wanted.rosters))


if __name__ == "__main__":
    main()
