"""An agent's own rules: the fourth permission layer. An unset rule is the widest."""

from typing import Literal

from map_schemas.base import Id, Wire


class Include(Wire):
    include: list[Id]


AgentRule = Literal["all", "hierarchy", "scoped", "direct"] | Include | None
ScopeRule = Literal["all", "member"] | Include | None
OutsiderRule = Literal["all", "none"] | Include | None


class CanSee(Wire):
    agents: AgentRule = None
    scopes: ScopeRule = None
    structure: Literal["full", "local", "none"] | None = None


class CanMessage(Wire):
    agents: AgentRule = None
    scopes: ScopeRule = None


class AcceptsFrom(Wire):
    agents: AgentRule = None
    clients: OutsiderRule = None
    systems: OutsiderRule = None


class Permissions(Wire):
    can_see: CanSee | None = None
    can_message: CanMessage | None = None
    accepts_from: AcceptsFrom | None = None
