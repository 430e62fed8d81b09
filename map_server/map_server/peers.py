"""The seam for federation. The node routes remote addresses here; a gateway extension implements it."""

from collections.abc import Awaitable
from typing import Protocol

from map_schemas.addresses import Address
from map_schemas.errors import SystemNotFound
from map_schemas.messages import MessageMeta, SendParams, SendResult
from map_server.caller import Caller


class Peers(Protocol):
    def send(
        self, caller: Caller, sender: str, address: Address, params: SendParams, meta: MessageMeta
    ) -> SendResult | Awaitable[SendResult]:
        """Take a message whose address names another system. It must be queued before this returns, to keep order."""


class NoPeers:
    def send(self, caller: Caller, sender: str, address: Address, params: SendParams, meta: MessageMeta) -> SendResult:
        raise SystemNotFound(f"no peer system {address.system or 'at all'!r} is configured")
