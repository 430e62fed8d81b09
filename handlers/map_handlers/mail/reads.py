"""Conversations, turns and threads as one caller may read them."""

from map_handlers.listings import Listing
from map_handlers.mail import membership, records, turns
from map_handlers.mail.membership import Visitor, require_reader
from map_handlers.mail.records import ConversationRecord
from map_schemas import mail as wire
from map_server.paging import MAX_PAGE_BYTES
from map_server.storage.transaction import Reader

_HAS_MEMBER = "id IN (SELECT conversation FROM mail_members WHERE id IN (?, ?) AND present = 1)"
# The parts of `mail/get` share one reply.
_RECENT_TURNS_BYTES = MAX_PAGE_BYTES // 2
_THREADS_BYTES = MAX_PAGE_BYTES // 8
_MOST_FORMER_PARTICIPANTS = 200


def get(reader: Reader, visitor: Visitor, params: wire.GetParams) -> tuple[wire.GetResult, bool]:
    """The conversation with the parts asked for, and whether the visitor is in it."""
    record, member = membership.standing(reader, params.conversation_id, visitor)
    if member is None and (visitor.remote or record.conversation.join_policy != "open"):
        raise membership.outsider(record.id, visitor)
    include, result = params.include or wire.Include(), wire.GetResult(record.conversation)
    if include.participants:
        former = records.load_members(reader, record.id, present=False)[-_MOST_FORMER_PARTICIPANTS:]
        result.participants = [each.participant for each in records.load_members(reader, record.id) + former]
    if include.recent_turns is not None:
        seen = turns.seen_by(record.id, require_reader(reader, record.id, visitor))
        latest = seen.page(reader, None, include.recent_turns, descending=True, room=_RECENT_TURNS_BYTES)
        result.recent_turns = [*reversed(latest.items[: include.recent_turns])]
    if include.threads:
        result.threads = list_threads(reader, visitor, wire.ListThreadsParams(record.id), _THREADS_BYTES).threads
    if include.stats:
        _, counted = membership.require_member(reader, record.id, visitor)
        rows = turns.seen_by(record.id, counted).select(reader, "content_type, count(*)", "GROUP BY content_type")
        by_type, threads = {row[0]: row[1] for row in rows}, turns.threads_seen_by(record.id, counted).count(reader)
        result.stats = wire.Stats(sum(by_type.values()), by_type, record.conversation.participant_count, threads)
    return result, member is not None


def conversations(visitor: Visitor, wanted: wire.ConversationFilter) -> Listing[ConversationRecord]:
    found = Listing("mail_conversations", records.decode_conversation)
    if not visitor.operator:
        known = _HAS_MEMBER if visitor.remote else f"(join_policy = 'open' OR {_HAS_MEMBER})"
        found.where(known, visitor.name, visitor.alias)
    found.among("type", wanted.type).among("status", wanted.status).where("parent = ?", wanted.parent_conversation_id)
    found.where(_HAS_MEMBER, wanted.participant_id, wanted.participant_id)
    return found.where("created_at > ?", wanted.created_after).where("created_at < ?", wanted.created_before)


def joined_by(reader: Reader, visitor: Visitor) -> set[str]:
    statement = "SELECT conversation FROM mail_members WHERE id IN (?, ?) AND present = 1"
    return set(reader.column(statement, visitor.name, visitor.alias))


def list_turns(reader: Reader, visitor: Visitor, params: wire.ListTurnsParams) -> wire.TurnPage:
    member = require_reader(reader, params.conversation_id, visitor)
    found = turns.matching(reader, params.conversation_id, member, params.filter or wire.TurnFilter())
    page = found.page(reader, params.cursor, params.limit, descending=params.order == "desc")
    return wire.TurnPage([*page.items], page.more, page.cursor)


def replay(reader: Reader, visitor: Visitor, params: wire.ReplayParams) -> wire.ReplayResult:
    member = require_reader(reader, params.conversation_id, visitor)
    after = params.cursor or params.from_turn_id
    wanted = wire.TurnFilter(params.thread_id, content_types=params.content_types, after_turn_id=after)
    found = turns.matching(reader, params.conversation_id, member, wanted)
    page = found.where("created_at >= ?", params.from_timestamp).page(reader, None, params.limit)
    return wire.ReplayResult([*page.items], page.more, found.count(reader), page.cursor)


def list_threads(
    reader: Reader, visitor: Visitor, params: wire.ListThreadsParams, room: int = MAX_PAGE_BYTES
) -> wire.ThreadPage:
    conversation_id = params.conversation_id
    _, member = membership.require_member(reader, conversation_id, visitor)
    turns.require_thread(reader, conversation_id, member, params.parent_thread_id)
    found = turns.threads_seen_by(conversation_id, member).where("parent = ?", params.parent_thread_id)
    page = turns.count_into(reader, conversation_id, member, found.page(reader, params.cursor, params.limit, room=room))
    return wire.ThreadPage(page.items, page.more, page.cursor)
