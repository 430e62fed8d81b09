"""Changing what a connected participant may do."""

from map_schemas.base import Id, JsonObject, Wire
from map_schemas.capabilities import ADMINISTER
from map_schemas.method import Method


class UpdatePermissionsParams(Wire):
    """`client_id` is a participant, or one of its agents. `permissions` is a part of a capabilities object."""

    client_id: Id
    permissions: JsonObject


class UpdatePermissionsResult(Wire):
    success: bool
    effective_permissions: JsonObject


UPDATE_PERMISSIONS = Method(
    "map/permissions/update",
    UpdatePermissionsParams,
    UpdatePermissionsResult,
    ADMINISTER,
    "Switch capabilities of another session off, or on again.",
    repeatable=True,
)
