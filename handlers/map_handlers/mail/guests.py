"""What a peer's agent is told of a conversation: an agent that is not exposed to it goes by a handle."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct, structs

from map_schemas import mail as wire
from map_server.extension import Call, Extension, Handler, settled

# The fields that hold an agent's id, or a list of them.
_ID_FIELDS: dict[type, str] = {
    wire.Conversation: "created_by",
    wire.Participant: "id",
    wire.Thread: "created_by",
    wire.Turn: "participant",
    wire.Visibility: "ids",
}


def names_for(call: Call) -> Callable[[str], str]:
    system = call.caller.system
    return str if system is None else partial(call.node.router.peers.alias, system)


def guard(extension: Extension) -> Extension:
    """Put the results of all its federated methods through the exposure policy."""
    extension.handlers = [
        (method, partial(_serve, handler) if method.federated else handler, exclusive, counted)
        for method, handler, exclusive, counted in extension.handlers
    ]
    return extension


async def _serve(handler: Handler[Any, Any], call: Call, params: Any) -> Any:
    result = await settled(handler(call, params))
    return result if call.caller.system is None else _renamed(result, names_for(call))


def _renamed(value: Any, name: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_renamed(each, name) for each in value]
    if not isinstance(value, Struct):
        return value
    fields = {field: _renamed(each, name) for field, each in structs.asdict(value).items()}
    for kind, field in _ID_FIELDS.items():
        if isinstance(value, kind) and (ids := fields[field]):
            fields[field] = name(ids) if isinstance(ids, str) else [*map(name, ids)]
    if isinstance(value, wire.Participant) and fields["id"] != value.id:
        fields["agent_info"] = wire.AgentInfo(fields["id"])
    return structs.replace(value, **fields)
