"""One declaration per method drives validation, authorisation, the SDK's calls and the reference."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from map_schemas.capabilities import Capability

P = TypeVar("P")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Method(Generic[P, R]):
    """A JSON-RPC method.

    Attributes:
        needs: What the caller must have been granted.
        repeatable: Sending it twice does no harm, so the SDK sends it again after a reconnect.
        federated: An agent of a peer system may call it through the gateway.
    """

    name: str
    params: type[P]
    result: type[R]
    needs: Capability
    summary: str
    repeatable: bool = False
    federated: bool = False
