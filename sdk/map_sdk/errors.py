"""Errors for when the node could not be reached. When it said no, the error is the one that it raised.

MapError
└── TransportError
    ├── ConnectFailed    nothing was sent
    ├── ConnectionLost   a call that was under way may or may not have taken effect
    └── Timeout          likewise
"""

from map_schemas.errors import MapError


class TransportError(MapError):
    """The node did not answer."""

    category = "transport"
    retryable = True


class ConnectFailed(TransportError, ConnectionError):
    """No node was found, or no connection to it could be made."""


class ConnectionLost(TransportError, ConnectionError):
    """The connection ended, and the call could not be finished on a new one."""


class Timeout(TransportError, TimeoutError):
    """No answer came in time."""
