"""The methods for turns, threads and summaries."""

from typing import Literal

from msgspec import Raw

from map_schemas.base import Id, JsonObject, Limit, Millis, Text, Wire
from map_schemas.mail.base import (
    ANYWHERE,
    CAN_CREATE_THREADS,
    CAN_JOIN,
    CAN_VIEW_HISTORY,
    ConversationParams,
    Ids,
    Thread,
    Turn,
    Visibility,
)
from map_schemas.method import Method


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


ADD_TURN = Method("mail/turn", TurnParams, TurnResult, CAN_JOIN, "Add a turn to a conversation.", federated=True)
LIST_TURNS = Method("mail/turns/list", ListTurnsParams, TurnPage, CAN_VIEW_HISTORY, "A page of turns.", **ANYWHERE)
REPLAY = Method("mail/replay", ReplayParams, ReplayResult, CAN_VIEW_HISTORY, "The turns since a point.", **ANYWHERE)
SUMMARY = Method("mail/summary", SummaryParams, SummaryResult, CAN_VIEW_HISTORY, "Summarise turns.", **ANYWHERE)
CREATE_THREAD = Method(
    "mail/thread/create", CreateThreadParams, ThreadResult, CAN_CREATE_THREADS, "Branch off a turn.", federated=True
)
LIST_THREADS = Method(
    "mail/thread/list", ListThreadsParams, ThreadPage, CAN_VIEW_HISTORY, "A page of threads.", **ANYWHERE
)
