"""The bridge's agent, and the care that its messages need on their way to the host.

A host may cancel a call just as its result is being written, and then ignores that result. So messages are confirmed
only when the host makes its next call, and those of a call that turns out to be cancelled go back to the inbox.
"""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from map_schemas.messages import STEERING_RANK
from map_sdk import Agent, ConnectionLost, Message, Terminated, Timeout, connect
from map_sdk.client import SendOptions, To

_BATCH_MESSAGES = 20
_BATCH_BYTES = 32 * 1024
_REMEMBERED_CALLS = 16
_RECONNECT_SECONDS = 3
# The other side may be a model that looks at its inbox only now and then.
_QUESTION_SECONDS = 86_400


class Link:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._agent: Agent | None = None
        self._connecting = asyncio.Lock()
        self._handed: dict[str, list[Message]] = {}

    async def agent(self) -> Agent:
        """Connects if need be, so the host may start before the node does."""
        async with self._connecting:
            ended = self._agent._inbox.ended if self._agent else None
            if isinstance(ended, Terminated):
                raise Terminated(ended.message)
            if self._agent is None or ended is not None:
                await self.close()
                self._agent = await connect(**self._options, steering=(), reconnect_for=None, timeout=20)
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECONNECT_SECONDS):
                while not self._agent.connected:
                    await asyncio.sleep(0.05)
                return self._agent
        raise ConnectionLost("the node cannot be reached just now; the bridge keeps trying, so call again later")

    async def close(self) -> None:
        agent, self._agent = self._agent, None
        self.confirm_handed()
        self._handed.clear()
        if agent is not None:
            await agent.close()

    def confirm_handed(self) -> None:
        for messages in self._handed.values():
            for message in messages:
                message.ack()

    def cancelled(self, call_id: str) -> None:
        _put_back(self._handed.pop(call_id, ()))

    async def receive(self, call_id: str, seconds: float) -> list[Message]:
        """Wait for one message, and take with it those that are waiting already."""
        inbox, size = (await self.agent())._inbox, 0
        taken: list[Message] = []
        try:
            with suppress(TimeoutError):
                while len(taken) < _BATCH_MESSAGES and size < _BATCH_BYTES:
                    async with asyncio.timeout(0 if taken else seconds):
                        taken.append(await inbox.take())
                    size += len(taken[-1].raw_payload)
        except BaseException:
            _put_back(taken)
            raise
        self._hand(call_id, taken)
        return taken

    async def ask(self, call_id: str, to: To, payload: Any, seconds: float, options: SendOptions) -> Message | str:
        """The answer; or, if it is late, the correlation id with which it will come to the inbox."""
        agent, correlation_id = await self.agent(), f"ask_{secrets.token_hex(8)}"
        options = {**options, "ttl": _QUESTION_SECONDS, "correlation_id": correlation_id}
        asking = asyncio.create_task(agent.request(to, payload, timeout=seconds, **options))
        try:
            answer = await asyncio.shield(asking)
        except Timeout:
            await self.agent()  # Raises if it is the node that is silent.
            return correlation_id
        except asyncio.CancelledError:
            agent._inbox.questions.pop(correlation_id, None)
            asking.add_done_callback(_keep_answer)
            raise
        self._hand(call_id, [answer])
        return answer

    def _hand(self, call_id: str, messages: list[Message]) -> None:
        if messages:
            self._handed[call_id] = messages
        if len(self._handed) > _REMEMBERED_CALLS:
            for message in self._handed.pop(next(iter(self._handed))):
                message.ack()


def _put_back(messages: Iterable[Message]) -> None:
    for message in messages:
        message._inbox.enqueue(message, STEERING_RANK)  # At the front, where it was.


def _keep_answer(asking: asyncio.Task[Message]) -> None:
    if not asking.cancelled() and asking.exception() is None:
        _put_back([asking.result()])
