"""`client.mail`: durable conversations."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Raw

from map_schemas import mail as wire
from map_schemas.mail import Conversation, Participant, ParticipantRole, Thread, Turn, Visibility
from map_schemas.messages import SendResult
from map_schemas.method import Method
from map_sdk._json import encode
from map_sdk.client import Namespace, P, R, _built
from map_sdk.sending import To


class Mail(Namespace):
    async def create(
        self,
        subject: str | None = None,
        participants: Iterable[str] | Mapping[str, ParticipantRole] = (),
        *,
        invite_only: bool = False,
        type: wire.ConversationType | None = None,
        parent: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Conversation:
        """Start a conversation. `participants` are ids, or ids with their roles; they are members at once."""
        roles = participants if isinstance(participants, Mapping) else dict.fromkeys(_several(participants))
        invitees = [wire.Invitee(name, role) for name, role in roles.items()]
        policy: wire.JoinPolicy = "invite" if invite_only else "open"
        params = wire.CreateParams(type, subject, parent, None, invitees, None, metadata, policy)
        return (await self._call(wire.CREATE, params)).conversation

    async def get(self, conversation_id: str) -> Conversation:
        return (await self._call(wire.GET, wire.GetParams(conversation_id))).conversation

    async def conversations(self, /, **filter: Any) -> list[Conversation]:
        """Those that match, oldest first, as in `participant_id=...` or `status=["active"]`."""
        pages = await self._pages(wire.LIST, wire.ListParams(_built(wire.ConversationFilter, filter)))
        return [conversation for page in pages for conversation in page.conversations]

    async def participants(self, conversation_id: str) -> list[Participant]:
        """Those who are in it now."""
        pages = await self._pages(wire.GET, wire.GetParams(conversation_id, wire.Include(participants=True)))
        return [each for page in pages for each in page.participants or () if each.left_at is None]

    async def join(self, conversation_id: str, role: ParticipantRole | None = None) -> Participant:
        return (await self._call(wire.JOIN, wire.JoinParams(conversation_id, role))).participant

    async def invite(
        self, conversation_id: str, participant_id: str, role: ParticipantRole | None = None, **permissions: Any
    ) -> Participant:
        """Add someone, with permissions such as `history_access="from-join"` or `can_send=False`."""
        invitee = wire.Invitee(participant_id, role, wire.PermissionChanges(**permissions))
        return (await self._call(wire.INVITE, wire.InviteParams(conversation_id, invitee))).participant

    async def leave(self, conversation_id: str, reason: str | None = None) -> None:
        await self._call(wire.LEAVE, wire.ReasonParams(conversation_id, reason))

    async def close(self, conversation_id: str, reason: str | None = None) -> Conversation:
        return (await self._call(wire.CLOSE, wire.ReasonParams(conversation_id, reason))).conversation

    async def reopen(self, conversation_id: str) -> Conversation:
        return (await self._call(wire.REOPEN, wire.ReasonParams(conversation_id))).conversation

    async def say(
        self,
        conversation_id: str,
        content: Any,
        *,
        content_type: str | None = None,
        thread: str | None = None,
        in_reply_to: str | None = None,
        visible_to: Iterable[str] | Visibility | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Turn:
        """Add a turn: a string as `text`, anything else as `data`.

        Args:
            visible_to: The ids of those who may see it besides its author; an empty list makes it private.
        """
        if isinstance(content, str) and content_type in (None, "text"):
            content_type, content = "text", {"text": content}
        if not (visible_to is None or isinstance(visible_to, Visibility)):
            visible_to = Visibility("participants", ids) if (ids := _several(visible_to)) else Visibility("private")
        params = wire.TurnParams(
            conversation_id, content_type or "data", Raw(encode(content)), thread, in_reply_to, visible_to, metadata
        )
        return (await self._call(wire.ADD_TURN, params)).turn

    async def send(self, conversation_id: str, to: To, payload: Any = None) -> SendResult:
        """Send a message, and keep it as a turn that every participant sees."""
        return await self._client.send(to, payload, meta={"mail": {"conversationId": conversation_id}})

    async def turns(self, conversation_id: str, /, **filter: Any) -> list[Turn]:
        """The turns that the caller sees, oldest first, as in `after_turn_id=...` or `thread_id=...`."""
        params = wire.ListTurnsParams(conversation_id, _built(wire.TurnFilter, filter))
        return [turn for page in await self._pages(wire.LIST_TURNS, params) for turn in page.turns]

    async def create_thread(
        self, conversation_id: str, root_turn_id: str, subject: str | None = None, *, parent: str | None = None
    ) -> Thread:
        params = wire.CreateThreadParams(conversation_id, root_turn_id, subject, parent)
        return (await self._call(wire.CREATE_THREAD, params)).thread

    async def threads(self, conversation_id: str) -> list[Thread]:
        pages = await self._pages(wire.LIST_THREADS, wire.ListThreadsParams(conversation_id))
        return [thread for page in pages for thread in page.threads]

    async def summary(self, conversation_id: str, *, thread: str | None = None) -> wire.SummaryResult:
        """A summary of the turns that the caller sees, with their key points, decisions and open questions."""
        parts = wire.SummaryParts(True, True, True, True)
        params = wire.SummaryParams(conversation_id, wire.SummaryScope(thread_id=thread), parts)
        return await self._call(wire.SUMMARY, params)

    async def _call(self, method: Method[P, R], params: P) -> R:
        return await self._client.call(method, self._as_self(params))

    async def _pages(self, method: Method[P, R], params: P) -> list[R]:
        return await self._client._pages(method, self._as_self(params))

    def _as_self(self, params: P) -> P:
        assert isinstance(params, wire.Acting)
        params.sender = self._client._sender
        return params


def _several(ids: Iterable[str]) -> list[str]:
    return [ids] if isinstance(ids, str) else list(ids)
