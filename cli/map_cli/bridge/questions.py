"""Tells the model, through its inbox, of what it sent that has failed since the call returned."""

from contextlib import suppress

from msgspec import Raw, convert, json

from map_schemas.delivery import Failure
from map_schemas.messages import RANKS, Envelope
from map_sdk import Agent, MapError, Message, Reconnection
from map_sdk._inbox import Question

_REMEMBERED = 1000


class Undelivered(Message):
    """The bridge's own word, which no agent can forge. The node does not know it, so confirming it does nothing."""


class Questions:
    def __init__(self) -> None:
        self._asked: dict[str, Question] = {}

    def add(self, correlation_id: str, question: Question) -> None:
        self._asked[correlation_id] = question
        if len(self._asked) > _REMEMBERED:
            del self._asked[next(iter(self._asked))]

    def forget(self, correlation_id: str) -> None:
        self._asked.pop(correlation_id, None)

    def watch(self, agent: Agent) -> None:
        async def failed(failure: Failure) -> None:
            self._tell(agent, failure)

        async def catch_up(_: Reconnection) -> None:
            """The node reports failures only to a sender that is connected."""
            if self._asked:
                with suppress(MapError):  # The link broke again, or this agent may not read the log.
                    for event in await agent.replay(event_types=["message_failed"], correlation_ids=[*self._asked]):
                        if self._id_of(failure := convert(event.data, Failure)):
                            self._tell(agent, failure)

        agent.on_failure(failed)
        agent.on_reconnect(catch_up)

    def _id_of(self, failure: Failure) -> str | None:
        return next((key for key, asked in self._asked.items() if asked.message_id == failure.message_id), None)

    def _tell(self, agent: Agent, failure: Failure) -> None:
        question_id = self._id_of(failure)
        if question_id and self._asked.pop(question_id).answer.done():
            return  # `ask` itself has said so.
        facts = {
            "question_id": question_id,
            "to": failure.recipient,
            "reason": failure.reason,
            "detail": failure.detail,
        }
        payload = Raw(json.encode({name: value for name, value in facts.items() if value}))
        envelope = Envelope(f"{failure.message_id} {failure.recipient}", "", Raw(b"null"), 0, payload)
        agent._inbox.enqueue(Undelivered(agent._inbox, envelope, None), RANKS["normal"])
