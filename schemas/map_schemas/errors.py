"""MAP's errors. The node raises these classes, and the SDK raises the same ones again.

    MapError
    ├── ProtocolError   ParseError, InvalidRequest, MethodNotFound, InvalidParams
    ├── AuthError       AuthRequired, AuthFailed, TokenExpired, PermissionDenied, InsufficientScope, ...
    ├── RoutingError    AddressNotFound, AgentNotFound, ScopeNotFound, DeliveryFailed, AddressAmbiguous
    ├── AgentError      AlreadyExists, InvalidState, NotResponding, Terminated, SpawnFailed
    ├── ResourceError   Exhausted, RateLimited, QuotaExceeded, NotFound
    ├── FederationError FederationUnavailable, SystemNotFound, RouteRejected, ...
    └── InternalError

A subclass that sets `code` is registered under it, so an extension's errors come back typed too.
"""

from typing import Any, ClassVar

from map_schemas.base import JsonObject

_BY_CODE: dict[int, type["MapError"]] = {}


class MapError(Exception):
    """The node said no. `details` holds what a program needs to act on it."""

    code: int = -32603
    category: ClassVar[str] = "internal"
    retryable: bool = False

    def __init_subclass__(cls) -> None:
        if "code" in vars(cls):
            _BY_CODE.setdefault(cls.code, cls)

    def __init__(self, message: str, /, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = details
        self.data: JsonObject = {}

    def with_data(self, **data: Any) -> "MapError":
        """Add fields that MAP places directly in the error's `data`."""
        self.data |= data
        return self

    @property
    def retry_after(self) -> float | None:
        """Seconds to wait before trying again, if the node said."""
        millis: int | None = self.data.get("retryAfterMs")
        return None if millis is None else millis / 1000

    def to_wire(self) -> JsonObject:
        data: JsonObject = {"category": self.category, "retryable": self.retryable, **self.data}
        if self.details:
            data["details"] = self.details
        return {"code": self.code, "message": self.message, "data": data}

    @staticmethod
    def from_wire(code: int, message: str, data: object = None) -> "MapError":
        error = _BY_CODE.get(code, MapError)(message)
        error.code = code
        if isinstance(data, dict):
            error.data = data
            error.details = data.get("details") or {}
            error.retryable = data.get("retryable", error.retryable)
        return error


def known_errors() -> list[type[MapError]]:
    return [_BY_CODE[code] for code in sorted(_BY_CODE)]


class ProtocolError(MapError):
    """The request was malformed."""

    category = "protocol"


class ParseError(ProtocolError):
    """The frame is not JSON."""

    code = -32700


class InvalidRequest(ProtocolError):
    """The frame is not a JSON-RPC request, or is past a limit."""

    code = -32600


class MethodNotFound(ProtocolError):
    """There is no such method."""

    code = -32601


class InvalidParams(ProtocolError):
    """A parameter is missing or wrong."""

    code = -32602


class AuthError(MapError):
    """The caller is unknown, or may not do this."""

    category = "auth"


class AuthRequired(AuthError):
    """No credential has been presented."""

    code = 1000


class AuthFailed(AuthError):
    """The credential is unknown or revoked."""

    code = 1001


class TokenExpired(AuthError):
    """The credential has expired."""

    code = 1002


class PermissionDenied(AuthError):
    """A role, a policy or an agent's rules forbid it."""

    code = 1003


class InsufficientScope(AuthError):
    """A delegated credential was not given this capability."""

    code = 1004


class AuthMethodUnsupported(AuthError):
    """The node does not take that kind of credential."""

    code = 1005


class InvalidCredentials(AuthError):
    """A new credential belongs to another principal or role than the session."""

    code = 1006


class RoutingError(MapError):
    """A message had nowhere to go."""

    category = "routing"


class AddressNotFound(RoutingError):
    """There is no such participant."""

    code = 2000


class AgentNotFound(RoutingError):
    """There is no such agent, or the caller may not see it."""

    code = 2001


class ScopeNotFound(RoutingError):
    """There is no such scope, or the caller may not see it."""

    code = 2002


class DeliveryFailed(RoutingError):
    """The recipient is offline, gave up on the message, or did not take it in time."""

    code = 2003


class AddressAmbiguous(RoutingError):
    """The address mixes two forms."""

    code = 2004


class AgentError(MapError):
    """An agent is not in a state to allow it."""

    category = "agent"


class AlreadyExists(AgentError):
    """The id is taken."""

    code = 3000


class InvalidState(AgentError):
    """The change is not possible from the present state."""

    code = 3001


class NotResponding(AgentError):
    """The recipient did not confirm in time."""

    code = 3002
    retryable = True


class Terminated(AgentError):
    """The agent has stopped or failed."""

    code = 3003


class SpawnFailed(AgentError):
    """The parent cannot have this child."""

    code = 3004


class ResourceError(MapError):
    """A limit was reached, or something stored is missing."""

    category = "resource"


class Exhausted(ResourceError):
    """A mailbox or the disk is full, or the database is away."""

    code = 4000
    retryable = True


class RateLimited(ResourceError):
    """The token's rate limit was reached; see `retry_after`."""

    code = 4001
    retryable = True


class QuotaExceeded(ResourceError):
    """One connection or record has reached its limit."""

    code = 4002


class NotFound(ResourceError):
    """There is no such token, session or stored item."""

    code = 90000


class FederationError(MapError):
    """A peer system could not be reached, or refused."""

    category = "federation"


class FederationUnavailable(FederationError):
    """The link to the peer is down."""

    code = 5000
    retryable = True


class SystemNotFound(FederationError):
    """No such peer is configured."""

    code = 5001


class FederationAuthFailed(FederationError):
    """The peer did not prove who it is."""

    code = 5002


class RouteRejected(FederationError):
    """A policy refuses the route."""

    code = 5003


class FederationLoop(FederationError):
    """The envelope has been here before."""

    code = 5010


class TooManyHops(FederationError):
    """The envelope has reached its hop limit."""

    code = 5011


class InternalError(MapError):
    """A fault in the node; its log has the cause."""

    code = -32603
