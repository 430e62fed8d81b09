"""What mail holds, and what all of its methods share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from map_schemas.base import Id, JsonObject, Wire
from map_schemas.capabilities import Capability

ConversationType = Literal["user-session", "agent-task", "multi-agent", "mixed"]
ConversationStatus = Literal["active", "paused", "completed", "failed", "archived"]
ParticipantRole = Literal["initiator", "assistant", "worker", "observer", "moderator"]
HistoryAccess = Literal["none", "from-join", "full"]
JoinPolicy = Literal["open", "invite"]
Ids = Annotated[list[Id], Meta(max_length=1000)]

TURN_NOTIFICATION = "mail/turn.received"

CAN_CREATE = Capability("mail.canCreate", ("agent",))
CAN_JOIN = Capability("mail.canJoin", ("agent",))
CAN_INVITE = Capability("mail.canInvite", ("agent",))
CAN_VIEW_HISTORY = Capability("mail.canViewHistory", ("agent", "observer"))
CAN_CREATE_THREADS = Capability("mail.canCreateThreads", ("agent",))

# For a method that is safe to repeat, and that peers' agents may call too.
ANYWHERE = {"repeatable": True, "federated": True}


class Conversation(Wire):
    id: str
    type: ConversationType
    status: ConversationStatus
    participant_count: int
    created_at: int
    updated_at: int
    created_by: str
    join_policy: JoinPolicy
    subject: str | None = None
    closed_at: int | None = None
    parent_conversation_id: str | None = None
    parent_turn_id: str | None = None
    metadata: JsonObject | None = None


class Permissions(Wire):
    can_send: bool
    can_observe: bool
    can_invite: bool
    can_remove: bool
    can_create_threads: bool
    can_see_internal: bool
    history_access: HistoryAccess


class PermissionChanges(Wire):
    """What is to differ from the role's permissions."""

    can_send: bool | None = None
    can_observe: bool | None = None
    can_invite: bool | None = None
    can_remove: bool | None = None
    can_create_threads: bool | None = None
    can_see_internal: bool | None = None
    history_access: HistoryAccess | None = None


class AgentInfo(Wire):
    agent_id: str
    name: str | None = None
    role: str | None = None


class Participant(Wire):
    id: str
    type: Literal["user", "agent", "system"]
    role: ParticipantRole
    joined_at: int
    permissions: Permissions
    left_at: int | None = None
    agent_info: AgentInfo | None = None


class Visibility(Wire):
    """Who sees a turn besides its author."""

    type: Literal["all", "participants", "role", "private"]
    ids: Ids | None = None
    roles: Ids | None = None


class TurnSource(Wire):
    type: Literal["explicit", "intercepted"]
    method: str | None = None
    message_id: str | None = None


class Turn(Wire):
    id: str
    conversation_id: str
    participant: str
    timestamp: int
    content_type: str
    content: Any
    source: TurnSource
    thread_id: str | None = None
    in_reply_to: str | None = None
    visibility: Visibility | None = None
    status: str | None = None
    metadata: JsonObject | None = None


class Thread(Wire):
    id: str
    conversation_id: str
    root_turn_id: str
    turn_count: int
    participant_count: int
    created_at: int
    updated_at: int
    created_by: str
    subject: str | None = None
    parent_thread_id: str | None = None


class MailMeta(Wire):
    """`meta.mail` of a message that is also to be kept as a turn."""

    conversation_id: Id
    thread_id: Id | None = None
    in_reply_to: Id | None = None
    visibility: Visibility | None = None


class Acting(Wire, kw_only=True):
    """`from` chooses among the agents of a connection that has several."""

    sender: str | None = field(name="from", default=None)


class ConversationParams(Acting):
    conversation_id: Id
