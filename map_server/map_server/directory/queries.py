"""Filters and edges over agents as a caller has been shown them."""

from collections.abc import Mapping
from typing import Any

from map_schemas.agents import Agent, AgentFilter, Edge


def matches(agent: Agent, wanted: AgentFilter) -> bool:
    descriptor = agent.capability_descriptor or {}
    return (
        (not wanted.states or agent.state in wanted.states)
        and (not wanted.roles or agent.role in wanted.roles)
        and (not wanted.scopes or any(scope in wanted.scopes for scope in agent.scopes))
        and wanted.parent in (None, agent.parent)
        and wanted.has_children in (None, bool(agent.children))
        and wanted.online in (None, agent.online)
        and wanted.owner_id in (None, agent.owner_id)
        and wanted.persistent_id in (None, (agent.persistent_identity or {}).get("persistentId"))
        and (not wanted.capability_id or wanted.capability_id in _listed(descriptor.get("capabilities"), "id"))
        and (not wanted.accepts or wanted.accepts in _listed(descriptor.get("accepts"), "contentType"))
        and (not wanted.tags or any(tag in wanted.tags for tag in _listed(descriptor.get("tags"), "")))
    )


def edges_between(nodes: Mapping[str, Agent], include_relationships: bool) -> list[Edge]:
    edges = [(node.parent, node.id, "parent-child") for node in nodes.values() if node.parent]
    for node in nodes.values() if include_relationships else ():
        for relation in node.relationships or ():
            # An edge of supervision runs from the supervisor.
            ends = (relation.agent_id, node.id) if relation.type == "supervisor" else (node.id, relation.agent_id)
            edges.append((*ends, "supervisor" if relation.type == "supervised" else relation.type))
    return [Edge(*edge) for edge in dict.fromkeys(edges) if edge[0] in nodes and edge[1] in nodes]


def _listed(items: object, key: str) -> list[Any]:
    """A descriptor is the agent's own JSON, so any part of it may have another shape."""
    return [item.get(key) if isinstance(item, dict) else item for item in items] if isinstance(items, list) else []
