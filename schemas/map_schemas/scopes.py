"""Scopes: named groups of agents, with policies."""

from typing import Literal

from map_schemas.agents import Agent
from map_schemas.base import Id, JsonObject, Limit, Text, Wire
from map_schemas.capabilities import CREATE_SCOPES, MANAGE_SCOPES, QUERY, REGISTER
from map_schemas.method import Method

JoinPolicy = Literal["open", "invite", "role", "system"]
SendPolicy = Literal["members", "any"]
ScopeVisibility = Literal["public", "members", "system"]


class ScopeFields(Wire, kw_only=True):
    name: Text | None = None
    description: Text | None = None
    parent: Id | None = None
    metadata: JsonObject | None = None
    join_policy: JoinPolicy | None = None
    auto_join_roles: list[Id] | None = None
    send_policy: SendPolicy | None = None
    visibility: ScopeVisibility | None = None
    message_visibility: ScopeVisibility | None = None
    persistent: bool | None = None
    auto_delete: bool | None = None


class Scope(ScopeFields, kw_only=True):
    id: str


class CreateParams(ScopeFields, kw_only=True):
    scope_id: Id | None = None


class ScopeParams(Wire):
    scope_id: Id


class ScopeResult(Wire):
    scope: Scope


class DeleteResult(ScopeResult):
    deleted: bool


class ListParams(Wire):
    parent: str | None = None
    limit: Limit | None = None
    cursor: str | None = None


class ScopeList(Wire):
    scopes: list[Scope]
    next_cursor: str | None = None


class MembershipParams(Wire):
    scope_id: Id
    agent_id: Id


class JoinResult(ScopeResult):
    joined: bool
    agent: Agent


class LeaveResult(ScopeResult):
    left: bool
    agent: Agent


class MembersParams(Wire):
    scope_id: Id
    limit: Limit | None = None
    cursor: str | None = None


class Members(Wire):
    members: list[str]
    next_cursor: str | None = None


CREATE_SCOPE = Method("map/scopes/create", CreateParams, ScopeResult, CREATE_SCOPES, "Create a scope, without joining.")
DELETE_SCOPE = Method("map/scopes/delete", ScopeParams, DeleteResult, MANAGE_SCOPES, "Delete a scope.")
GET_SCOPE = Method("map/scopes/get", ScopeParams, ScopeResult, QUERY, "One scope.", repeatable=True)
LIST_SCOPES = Method("map/scopes/list", ListParams, ScopeList, QUERY, "List scopes, by id.", repeatable=True)
JOIN_SCOPE = Method("map/scopes/join", MembershipParams, JoinResult, REGISTER, "Add an agent.", repeatable=True)
LEAVE_SCOPE = Method("map/scopes/leave", MembershipParams, LeaveResult, REGISTER, "Take an agent out.", repeatable=True)
LIST_MEMBERS = Method("map/scopes/members", MembersParams, Members, QUERY, "A scope's members.", repeatable=True)
