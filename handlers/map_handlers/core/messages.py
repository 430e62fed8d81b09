"""Sending and steering."""

from collections.abc import Awaitable

from msgspec import Raw, json

from map_schemas.messages import INJECT, SEND_MESSAGE, InjectParams, InjectResult, SendParams, SendResult
from map_server.extension import Call, Extension, settled

part = Extension("messages")


@part.handles(SEND_MESSAGE)
def send(call: Call, params: SendParams) -> SendResult | Awaitable[SendResult]:
    return call.node.router.send(call.caller, params)


@part.handles(INJECT)
async def inject(call: Call, params: InjectParams) -> InjectResult:
    call.node.access.find_agent(call.caller, params.agent_id)
    meta = (params.meta or {}) | {"delivery": params.delivery or "best-effort"}
    to = json.encode({"agent": params.agent_id})
    sent = await settled(send(call, SendParams(Raw(to), params.content, Raw(json.encode(meta)), params.sender)))
    return InjectResult(True, (sent.steered or {}).get(params.agent_id, "queue"), sent.message_id)
