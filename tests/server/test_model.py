"""Routing, visibility and filters on random teams agree with a model written straight from the protocol."""

import random
from dataclasses import dataclass

import pytest

from tests.support.wire import Refused

ROLES, SCOPES = ["planner", "worker"], ["red", "blue"]


@dataclass
class Member:
    id: str
    role: str
    parent: "Member | None"
    scopes: set
    visibility: str

    @property
    def ancestors(self):
        return [self.parent, *self.parent.ancestors] if self.parent else []

    def sees(self, other):
        rules = {"public": True, "parent-only": other.parent is self, "scope": bool(self.scopes & other.scopes)}
        return other is self or rules.get(other.visibility, False)


def addresses(me, team):
    """Each group address, with the members that it means."""
    yield {"broadcast": True}, team
    yield {"parent": True}, me.ancestors[:1]
    yield {"ancestors": True, "depth": 2}, me.ancestors[:2]
    yield {"children": True}, [m for m in team if m.parent is me]
    yield {"descendants": True}, [m for m in team if me in m.ancestors]
    yield {"descendants": True, "depth": 2}, [m for m in team if me in m.ancestors[:2]]
    yield {"siblings": True}, [m for m in team if me.parent and m.parent is me.parent]
    yield {"role": "worker"}, [m for m in team if m.role == "worker"]
    yield {"role": "worker", "within": "red"}, [m for m in team if m.role == "worker" and "red" in m.scopes]
    yield {"scope": "blue"}, [m for m in team if "blue" in m.scopes]


@pytest.mark.parametrize("seed", range(6))
async def test_the_node_agrees_with_the_model(node, seed):
    chance, team, wires = random.Random(seed), [], {}
    client = await node.wire()
    for scope in SCOPES:
        await client.call("map/scopes/create", scopeId=scope, sendPolicy="any")
    for number in range(9):
        scopes = set(chance.sample(SCOPES, chance.randrange(3)))
        visibility = chance.choice(["public", "public", "parent-only", "scope", "system"])
        me = Member(f"agent-{number}", chance.choice(ROLES), chance.choice([None, *team[-4:]]), scopes, visibility)
        parent = me.parent and me.parent.id
        wires[me.id] = await node.wire_agent(
            me.id, role=me.role, parent=parent, scopes=[*scopes], visibility=visibility
        )
        team.append(me)

    sends = []
    for me in team:
        wire = wires[me.id]
        assert [a["id"] for a in (await wire.call("map/agents/list"))["agents"]] == [m.id for m in team if me.sees(m)]
        for to, meant in addresses(me, team):
            reached = [m for m in meant if m is not me and me.sees(m)]
            meta = {"delivery": chance.choice(["guaranteed", "fire-and-forget"])}
            result = await wire.call("map/send", to=to, payload=len(sends), meta=meta)
            assert sorted(result["delivered"]) == sorted(m.id for m in reached), (me, to)
            sends.append((me, reached))
        for other in team:
            try:
                await wire.call("map/agents/get", agentId=other.id)
                assert me.sees(other)
            except Refused as error:
                assert (error.code, me.sees(other)) == (2001, False)

    for me in team:
        wire, root = wires[me.id], chance.choice(team)
        await wire.settle()
        assert wire.payloads == [number for number, (_, reached) in enumerate(sends) if me in reached]
        filters = [
            ({}, lambda sender, reached: True),
            ({"fromRoles": ["worker"], "scopes": []}, lambda sender, reached: sender.role == "worker"),
            ({"agents": ["agent-1", "*-2"]}, lambda sender, reached: sender.id in ("agent-1", "agent-2")),
            (
                {"subtree": root.id},
                lambda s, reached, root=root, me=me: (
                    me.sees(root) and any(root in [m, *m.ancestors] for m in [s, *reached] if me.sees(m))
                ),
            ),
        ]
        for wanted, matches in filters:
            events = await wire.replay(eventTypes=["message.sent"], **wanted)
            expected = [
                (sender.id, number if any(me in [m, *m.ancestors] for m in [sender, *reached]) else None)
                for number, (sender, reached) in enumerate(sends)
                if (me.sees(sender) or me in reached) and matches(sender, reached)
            ]
            assert [(event["source"], event["data"]["message"].get("payload")) for event in events] == expected
        # An agent that writes to another reveals itself to that one; nothing else may.
        known = {m.id for m in team if me.sees(m)} | {sender.id for sender, reached in sends if me in reached}
        learnt = str([await wire.replay(), await wire.call("map/structure/graph"), await wire.call("map/agents/list")])
        assert {m.id for m in team if m.id in learnt} <= known
