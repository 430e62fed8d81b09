"""The spellings of MAP's early drafts and prose, translated in front of the same handlers."""

from typing import Any

from msgspec import Raw, json

from map_schemas.addresses import parse_address
from map_schemas.agents import GRAPH, REGISTER_AGENT, SPAWN_AGENT
from map_schemas.events import REPLAY, SUBSCRIBE
from map_schemas.messages import INJECT, SEND_MESSAGE
from map_server.extension import Call, Extension, Translation

part = Extension("drafts")

Fields = dict[str, Raw]


@part.translates("map/agent.register", REGISTER_AGENT)
def register(call: Call, fields: Fields) -> Translation:
    # From an agent this is how the draft spawns, and the parent defaults to the caller.
    is_agent = call.caller.name in call.caller.agents and _value(fields, "agentId") != call.caller.name
    method = SPAWN_AGENT if is_agent else REGISTER_AGENT
    return Translation(method, fields, lambda result: {"agentId": result.agent.id, "registered": True})


@part.translates("map/hierarchy.get", GRAPH)
def hierarchy(call: Call, fields: Fields) -> Translation:
    return Translation(GRAPH, _renamed(fields, agentId="rootAgentId"))


@part.translates("map/broadcast", SEND_MESSAGE)
def broadcast(call: Call, fields: Fields) -> Translation:
    to = {"scope": fields["scope"]} if "scope" in fields else {"broadcast": True}
    return Translation(SEND_MESSAGE, {"to": to} | fields)


@part.translates(INJECT.name, INJECT)
def inject(call: Call, fields: Fields) -> Translation:
    if "to" not in fields:
        return Translation(INJECT, fields)
    address, meta = parse_address(bytes(fields["to"])), _object(fields, "meta")
    if address.form != "agent" or address.system is not None:
        as_send = fields | {"meta": {"delivery": "best-effort"} | meta}
        return Translation(SEND_MESSAGE, as_send, lambda result: {"injected": True})
    params = {"agentId": address.names[0], "delivery": meta.get("delivery")}
    return Translation(INJECT, params | _renamed(fields, payload="content"))


@part.translates(SUBSCRIBE.name, SUBSCRIBE)
def subscribe(call: Call, fields: Fields) -> Translation:
    return Translation(SUBSCRIBE, _renamed(fields, fromEventId="replayFrom", fromTimestamp="replayFrom"))


@part.translates(REPLAY.name, REPLAY)
def replay(call: Call, fields: Fields) -> Translation:
    start = "afterEventId" if isinstance(_value(fields, "from"), str) else "fromTimestamp"
    return Translation(REPLAY, _object(fields, "options") | _renamed(fields, to="toTimestamp", **{"from": start}))


def _renamed(fields: Fields, **names: str) -> Fields:
    """Where both spellings are given, the published one wins."""
    return {new: fields[old] for old, new in names.items() if old in fields} | fields


def _value(fields: Fields, name: str) -> Any:
    return json.decode(fields.get(name, b"null"))


def _object(fields: Fields, name: str) -> Fields:
    return json.decode(fields.get(name, b"null"), type=Fields | None) or {}
