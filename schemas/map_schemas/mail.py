"""Mail: conversations with their participants, turns and threads."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, field

from map_schemas.base import Count, Id, JsonObject, Limit, Millis, Text, Wire
from map_schemas.capabilities import Capability
from map_schemas.errors import MapError
from map_schemas.method import Method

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


class MailError(MapError):
    """A conversation does not allow it."""

    category = "mail"


class ConversationNotFound(MailError):
    """There is no such conversation, or the caller may not know of it."""

    code = 10000


class ConversationClosed(MailError):
    """The conversation takes no more changes."""

    code = 10001


class NotAParticipant(MailError):
    """The caller has not joined the conversation, or has left it."""

    code = 10002


class MailPermissionDenied(MailError):
    """The caller's permissions in the conversation forbid it."""

    code = 10003


class TurnNotFound(MailError):
    """There is no such turn in the conversation, or the caller may not see it."""

    code = 10004


class ThreadNotFound(MailError):
    """There is no such thread in the conversation, or the caller may not see its root."""

    code = 10005


class InvalidTurnContent(MailError):
    """The content type is unknown, or the content does not fit it."""

    code = 10006


class AlreadyJoined(MailError):
    """That participant is in the conversation already."""

    code = 10007


class InvitationRequired(MailError):
    """The conversation can be entered by invitation only."""

    code = 10008


class HistoryAccessDenied(MailError):
    """The caller may not read this conversation's past turns."""

    code = 10009


class ParentConversationNotFound(MailError):
    """There is no such parent conversation."""

    code = 10010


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


class Invitee(Wire):
    id: Id
    role: ParticipantRole | None = None
    permissions: PermissionChanges | None = None


class InitialTurn(Wire):
    content_type: Id
    content: Raw
    visibility: Visibility | None = None


class CreateParams(Acting):
    type: ConversationType | None = None
    subject: Text | None = None
    parent_conversation_id: Id | None = None
    parent_turn_id: Id | None = None
    initial_participants: Annotated[list[Invitee], Meta(max_length=1000)] | None = None
    initial_turn: InitialTurn | None = None
    metadata: JsonObject | None = None
    join_policy: JoinPolicy | None = None


class CreateResult(Wire):
    conversation: Conversation
    participant: Participant
    initial_turn: Turn | None = None


class Include(Wire):
    participants: bool | None = None
    threads: bool | None = None
    recent_turns: Count | None = None
    stats: bool | None = None


class GetParams(ConversationParams):
    include: Include | None = None
    cursor: Annotated[str, Meta(pattern=r"^[0-9]{1,18}$")] | None = None


class Stats(Wire):
    total_turns: int
    turns_by_content_type: dict[str, int]
    active_participants: int
    thread_count: int


class GetResult(Wire):
    """`truncated` names the parts that were cut to fit the reply. `next_cursor` leads to the other participants."""

    conversation: Conversation
    participants: list[Participant] | None = None
    threads: list[Thread] | None = None
    recent_turns: list[Turn] | None = None
    stats: Stats | None = None
    truncated: list[str] | None = None
    next_cursor: str | None = None


class ConversationFilter(Wire):
    type: list[ConversationType] | None = None
    status: list[ConversationStatus] | None = None
    participant_id: Id | None = None
    created_after: Millis | None = None
    created_before: Millis | None = None
    parent_conversation_id: Id | None = None


class ListParams(Acting):
    filter: ConversationFilter | None = None
    limit: Limit | None = None
    cursor: Id | None = None


class ConversationPage(Wire):
    conversations: list[Conversation]
    has_more: bool
    next_cursor: str | None = None


class ReasonParams(ConversationParams):
    reason: Text | None = None


class ConversationResult(Wire):
    conversation: Conversation


class CatchUp(Wire):
    since: Id | Millis | None = field(name="from", default=None)
    limit: Limit | None = None
    include_summary: bool | None = None


class JoinParams(ConversationParams):
    role: ParticipantRole | None = None
    catch_up: CatchUp | None = None


class JoinResult(Wire):
    conversation: Conversation
    participant: Participant
    history: list[Turn] | None = None
    history_cursor: str | None = None
    summary: str | None = None


class LeaveResult(Wire):
    success: bool
    left_at: int


class InviteParams(ConversationParams):
    participant: Invitee
    message: Text | None = None


class InviteResult(Wire):
    invited: bool
    participant: Participant


class TurnParams(ConversationParams):
    content_type: Id
    content: Raw
    thread_id: Id | None = None
    in_reply_to: Id | None = None
    visibility: Visibility | None = None
    metadata: JsonObject | None = None
    participant_id: str | None = None


class TurnResult(Wire):
    turn: Turn


class TurnFilter(Wire):
    thread_id: Id | None = None
    include_all_threads: bool | None = None
    content_types: Ids | None = None
    participant_id: Id | None = None
    after_turn_id: Id | None = None
    before_turn_id: Id | None = None
    after_timestamp: Millis | None = None
    before_timestamp: Millis | None = None


class ListTurnsParams(ConversationParams):
    filter: TurnFilter | None = None
    limit: Limit | None = None
    order: Literal["asc", "desc"] | None = None
    cursor: Id | None = None


class TurnPage(Wire):
    """`next_cursor` is the last turn's id, so it also works as `afterTurnId`, `beforeTurnId` or `fromTurnId`."""

    turns: list[Turn]
    has_more: bool
    next_cursor: str | None = None


class CreateThreadParams(ConversationParams):
    root_turn_id: Id
    subject: Text | None = None
    parent_thread_id: Id | None = None


class ThreadResult(Wire):
    thread: Thread


class ListThreadsParams(ConversationParams):
    parent_thread_id: Id | None = None
    limit: Limit | None = None
    cursor: Id | None = None


class ThreadPage(Wire):
    threads: list[Thread]
    has_more: bool
    next_cursor: str | None = None


class ReplayParams(ConversationParams):
    from_turn_id: Id | None = None
    from_timestamp: Millis | None = None
    thread_id: Id | None = None
    content_types: Ids | None = None
    limit: Limit | None = None
    cursor: Id | None = None


class ReplayResult(Wire):
    """`missed_count` is the number of matching turns from the starting point on, on this page or not."""

    turns: list[Turn]
    has_more: bool
    missed_count: int
    next_cursor: str | None = None


class SummaryScope(Wire):
    from_turn_id: Id | None = None
    to_turn_id: Id | None = None
    thread_id: Id | None = None


class SummaryParts(Wire):
    key_points: bool | None = None
    key_decisions: bool | None = None
    open_questions: bool | None = None
    participants: bool | None = None


class SummaryParams(ConversationParams):
    scope: SummaryScope | None = None
    include: SummaryParts | None = None


class SummaryResult(Wire):
    """`turn_count` is the number of turns that it covers: the latest ones, if there were too many."""

    summary: str
    generated: bool
    turn_count: int
    key_points: list[str] | None = None
    key_decisions: list[str] | None = None
    open_questions: list[str] | None = None
    participants: list[str] | None = None


class Present(Wire):
    id: str
    role: ParticipantRole
    online: bool


class PresenceResult(Wire):
    participants: list[Present]


_READ = {"repeatable": True, "federated": True}

CREATE = Method("mail/create", CreateParams, CreateResult, CAN_CREATE, "Start a conversation.")
GET = Method("mail/get", GetParams, GetResult, CAN_VIEW_HISTORY, "A conversation, with the parts asked for.", **_READ)
LIST = Method("mail/list", ListParams, ConversationPage, CAN_VIEW_HISTORY, "A page of conversations.", **_READ)
CLOSE = Method("mail/close", ReasonParams, ConversationResult, CAN_JOIN, "Complete a conversation.")
REOPEN = Method("mail/reopen", ReasonParams, ConversationResult, CAN_JOIN, "Make a completed conversation active.")
JOIN = Method("mail/join", JoinParams, JoinResult, CAN_JOIN, "Join a conversation, and catch up on it.")
LEAVE = Method("mail/leave", ReasonParams, LeaveResult, CAN_JOIN, "Leave a conversation.", federated=True)
INVITE = Method("mail/invite", InviteParams, InviteResult, CAN_INVITE, "Add a participant to a conversation.")
PRESENCE = Method(
    "mail/presence", ConversationParams, PresenceResult, CAN_VIEW_HISTORY, "Who is online.", repeatable=True
)
ADD_TURN = Method("mail/turn", TurnParams, TurnResult, CAN_JOIN, "Add a turn to a conversation.", federated=True)
LIST_TURNS = Method("mail/turns/list", ListTurnsParams, TurnPage, CAN_VIEW_HISTORY, "A page of turns.", **_READ)
REPLAY = Method("mail/replay", ReplayParams, ReplayResult, CAN_VIEW_HISTORY, "The turns since a point.", **_READ)
SUMMARY = Method("mail/summary", SummaryParams, SummaryResult, CAN_VIEW_HISTORY, "Summarise turns.", **_READ)
CREATE_THREAD = Method(
    "mail/thread/create", CreateThreadParams, ThreadResult, CAN_CREATE_THREADS, "Branch off a turn.", federated=True
)
LIST_THREADS = Method(
    "mail/thread/list", ListThreadsParams, ThreadPage, CAN_VIEW_HISTORY, "A page of threads.", **_READ
)
