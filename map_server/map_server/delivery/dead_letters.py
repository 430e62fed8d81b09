"""Messages that could not be delivered. Each is kept for the operator, and its sender is told."""

from collections.abc import Iterator

from msgspec import Raw, json

from map_schemas.delivery import DeadLetter, DeadLetterList, DeadLetterQuery, Failure, FailureReason
from map_schemas.errors import AgentNotFound, DeliveryFailed, Exhausted, InvalidParams, NotFound
from map_server.log import chunks
from map_server.log.entries import EventEntry, MessageEntry
from map_server.paging import page_size, take_page
from map_server.settings import Retention
from map_server.storage.transaction import Reader, Transaction

FAILED_EVENT = "message_failed"

_CODES = {"mailbox_full": Exhausted.code, "recipient_removed": AgentNotFound.code}


def add(
    tx: Transaction,
    entry: MessageEntry,
    recipient: str,
    reason: FailureReason,
    detail: str | None = None,
    code: int | None = None,
) -> None:
    blob = chunks.encode(entry)
    tx.run(
        "INSERT INTO dead_letters VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        *(tx.next_seq, entry.id, recipient, reason, tx.now, len(blob), json.encode(detail), blob),
    )
    code = code or _CODES.get(reason, DeliveryFailed.code)
    data = json.encode(Failure(entry.id, entry.sender, Raw(entry.to), recipient, reason, code, detail))
    revealed = [entry.sender, recipient, *([*entry.delivered, *entry.queued] if entry.named else ())]
    # A handler's own words may quote the payload, so only the two ends read them.
    audience = [entry.sender, recipient] if detail else entry.audience
    tx.entries.append(
        EventEntry(
            FAILED_EVENT, data, entry.sender, revealed, entry.scope, audience, entry.priority, entry.correlation_id
        )
    )


def page(reader: Reader, query: DeadLetterQuery) -> DeadLetterList:
    def letters() -> Iterator[DeadLetter]:
        ids = reader.column(
            "SELECT id FROM dead_letters WHERE id > ? AND recipient = coalesce(?, recipient) ORDER BY id LIMIT ?",
            *(_number(query.cursor or "0", "cursor"), query.recipient, page_size(query.limit) + 1),
        )
        for letter_id in ids:
            [(recipient, reason, failed_at, detail, blob)] = reader.all(
                "SELECT recipient, reason, failed_at, detail, entry FROM dead_letters WHERE id = ?", letter_id
            )
            body = Raw(chunks.decode_message(blob).body)
            yield DeadLetter(str(letter_id), recipient, reason, failed_at, body, json.decode(detail))

    found, more = take_page(letters(), query.limit)
    return DeadLetterList(found, found[-1].id if more else None)


def take(tx: Transaction, letter_id: str) -> tuple[str, MessageEntry]:
    """Remove a dead letter; gives its recipient and its message."""
    row = tx.one("DELETE FROM dead_letters WHERE id = ? RETURNING recipient, entry", _number(letter_id, "id"))
    if row is None:
        raise NotFound(f"there is no dead letter {letter_id!r}")
    return row[0], chunks.decode_message(row[1])


def reasons(reader: Reader, message_id: str) -> dict[str, str]:
    """Why a message failed, for each recipient that it failed for."""
    rows = reader.all("SELECT recipient, reason FROM dead_letters WHERE message_id = ?", message_id)
    return {row[0]: row[1] for row in rows}


def overdue(reader: Reader, retention: Retention, now: int) -> list[int]:
    """The oldest letters that retention no longer allows."""
    excess = (reader.value("SELECT sum(size) FROM dead_letters") or 0) - retention.dead_letter_bytes
    found = []
    for letter_id, failed_at, size in reader.all("SELECT id, failed_at, size FROM dead_letters ORDER BY id LIMIT 8192"):
        if excess <= 0 and failed_at >= now - retention.dead_letter_seconds * 1000:
            break
        found.append(letter_id)
        excess -= size
    return found


def drop(tx: Transaction, letter_ids: list[int]) -> None:
    tx.run("DELETE FROM dead_letters WHERE id <= ?", letter_ids[-1])


def _number(text: str, field: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidParams(f"`{field}` is not one that a list of dead letters gave")
    return int(text)
