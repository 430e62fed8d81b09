"""Background work: opportunities reach the agents, leases lapse, and deadlines fall.

It looks only at what is in memory. Each transaction checks again, so any number of nodes may run it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable

from map_handlers.councils import assignment, lifecycle, records, seats
from map_handlers.councils.change import Context
from map_handlers.councils.records import STANDINGS, Lease, Standing
from map_schemas.addresses import REMOTE_PREFIX, split_remote_id
from map_schemas.agents import ENDED_STATES
from map_schemas.errors import Exhausted
from map_server.caller import Caller
from map_server.directory.records import AgentRecord
from map_server.extension import Extension
from map_server.ids import now_ms
from map_server.node import Node

_SWEEP_SECONDS = 0.1
_RETRY_SECONDS = 0.5

part = Extension("councils")


@part.lifespan
async def run(node: Node) -> AsyncIterator[None]:
    herald, clock = Herald(node), Clock(node)
    for standing in await node.store.read(records.read_standings):
        herald.note(standing)
        clock.note(standing)
    node.store.on(STANDINGS, herald.note)
    node.store.on(STANDINGS, clock.note)
    node.directory.agent_listeners.extend((herald.note_agent, clock.note_agent))
    node.spawn(herald.run())
    node.every(_SWEEP_SECONDS, clock.sweep)
    yield


class Herald:
    """Tells this node's agents of open seats: all of them at a new call, and each one as it arrives."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._calling: dict[str, Standing] = {}
        self._new_calls: set[str] = set()
        self._arrivals: set[str] = set()
        self._due = asyncio.Event()

    def note(self, standing: Standing) -> None:
        before = self._calling.get(standing.council_id)
        if not standing.call:
            self._calling.pop(standing.council_id, None)
            return
        self._calling[standing.council_id] = standing
        if before is None or before.call != standing.call:
            self._new_calls.add(standing.council_id)
            self._due.set()

    def note_agent(self, before: AgentRecord | None, agent: AgentRecord) -> None:
        if self._calling and _can_serve(agent) and not (before and _can_serve(before)):
            self._arrivals.add(agent.id)
            self._due.set()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            new_calls, arrivals, self._new_calls, self._arrivals = self._new_calls, self._arrivals, set(), set()
            try:
                await self._announce(new_calls, arrivals)
            except Exhausted:
                await asyncio.sleep(_RETRY_SECONDS)
                self._new_calls |= new_calls
                self._arrivals |= arrivals
                self._due.set()

    async def _announce(self, new_calls: set[str], arrivals: set[str]) -> None:
        node, context = self._node, Context.of(self._node)
        everyone, newcomers = self._here(node.directory.agents if new_calls else ()), self._here(arrivals)
        await _all_of(
            node.store.write(lifecycle.announce, context, council_id, recipients)
            for council_id, standing in self._calling.items()
            if (recipients := self._willing(standing, everyone if council_id in new_calls else newcomers))
        )

    def _here(self, agent_ids: Iterable[str]) -> list[str]:
        agents, online = self._node.directory.agents, self._node.presence.online
        return [i for i in agent_ids if (agent := agents.get(i)) and _can_serve(agent) and agent.owner in online]

    def _willing(self, standing: Standing, agent_ids: list[str]) -> list[str]:
        """A council is no way around the rules that keep its convener from messaging an agent."""
        access, convener = self._node.access, standing.convener
        if not access.ruled:
            return agent_ids
        caller = Caller(convener, convener, standing.principal, "agent", frozenset())
        return [agent_id for agent_id in agent_ids if not access.refusal_to_message(caller, convener, agent_id)]


class Clock:
    """Ends leases and meets deadlines. It watches only the holders that are away, and those on peers."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._standings: dict[str, Standing] = {}
        self._councils_of: dict[str, set[str]] = {}
        self._deadlines: dict[str, int] = {}
        self._watched: set[str] = set()
        self._missing_since: dict[str, int] = {}

    def note(self, standing: Standing) -> None:
        council_id = standing.council_id
        self._deadlines.pop(council_id, None)
        if before := self._standings.pop(council_id, None):
            for agent_id in {lease.agent_id for lease in before.leases}:
                self._councils_of[agent_id].remove(council_id)
                self._watched.add(agent_id)
        if not standing.live:
            return
        self._standings[council_id] = standing
        if standing.due_at is not None:
            self._deadlines[council_id] = standing.due_at
        for lease in standing.leases:
            self._councils_of.setdefault(lease.agent_id, set()).add(council_id)
            self._watched.add(lease.agent_id)

    def note_agent(self, before: AgentRecord | None, agent: AgentRecord) -> None:
        if agent.id in self._councils_of:
            self._watched.add(agent.id)

    async def sweep(self) -> None:
        node, now = self._node, now_ms()
        lapsed: dict[str, list[Lease]] = {}
        for agent_id in list(self._watched):
            for council_id, lease in self._lapsed_leases(agent_id, now):
                lapsed.setdefault(council_id, []).append(lease)
        due = [council_id for council_id, due_at in self._deadlines.items() if due_at <= now]
        if any(self._standings[council_id].bidding for council_id in due):
            await asyncio.to_thread(assignment.load_solver)
        if lapsed or due:
            context, write, started_at = Context.of(node), node.store.write, node.started_at
            writes = [
                write(seats.lapse, context, council_id, leases, started_at) for council_id, leases in lapsed.items()
            ]
            await _all_of([*writes, *(write(lifecycle.meet_deadlines, context, each, started_at) for each in due)])

    def _lapsed_leases(self, agent_id: str, now: int) -> list[tuple[str, Lease]]:
        if not self._councils_of[agent_id]:
            del self._councils_of[agent_id]
            self._missing_since.pop(agent_id, None)
            self._watched.remove(agent_id)
            return []
        node, standings = self._node, [self._standings[council_id] for council_id in self._councils_of[agent_id]]
        held = [(standing, lease) for standing in standings for lease in standing.leases if lease.agent_id == agent_id]
        if agent_id.startswith(REMOTE_PREFIX):
            peers, system = node.router.peers, split_remote_id(agent_id)[0]
            if peers.is_present(agent_id):
                self._missing_since.pop(agent_id, None)
                away_ms = -1
            else:
                away_ms = now - self._missing_since.setdefault(agent_id, now)
            return [(s.council_id, ls) for s, ls in held if away_ms >= s.lease_ms or not peers.exposes(system, s.tags)]
        agent = node.directory.agents.get(agent_id)
        lapsed = [(s.council_id, ls) for s, ls in held if seats.has_lapsed(ls, agent, s.lease_ms, node.started_at, now)]
        if agent and agent.online and not lapsed:
            self._watched.remove(agent_id)
        return lapsed


def _can_serve(agent: AgentRecord) -> bool:
    return agent.online and not agent.removed and agent.state not in ENDED_STATES


async def _all_of(writes: Iterable[Awaitable[None]]) -> None:
    """Wait for all, even if one fails."""
    for outcome in await asyncio.gather(*writes, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
