"""A coarse index, with which a filtered read skips the stretches of the log that cannot match.

For every few thousand entries, a row lists their event types and the hashes of their sources, scopes and correlation
ids. It is written in the background, so a send pays nothing for it, and what is not indexed yet is simply read.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from zlib import crc32

from msgspec import json

from map_server.log import chunks
from map_server.log.entries import EventEntry, MessageEntry
from map_server.storage.engine import Row
from map_server.storage.transaction import Reader, Transaction

_ENTRIES = 2048
_MOST_BYTES = 8 * 2**20
_MESSAGE_TYPES = ("message_sent", "message_delivered")


def next_row(reader: Reader) -> Row | None:
    """The index row for the oldest stretch that has none, once that stretch is long enough."""
    head = chunks.read_head(reader)
    first = max(reader.value("SELECT max(last) FROM log_index") or 0, head.trimmed_seq) + 1
    if head.seq - first + 1 < _ENTRIES:
        return None
    stretch = chunks.read(reader, first, first + _ENTRIES - 1, _MOST_BYTES)
    entries = [entry for chunk in stretch for entry in chunk.entries]
    messages = [entry for entry in entries if type(entry) is MessageEntry]
    events = [entry for entry in entries if type(entry) is EventEntry]
    both: list[MessageEntry | EventEntry] = [*messages, *events]
    return (
        stretch[-1].last,
        json.encode({*(event.type for event in events), *(_MESSAGE_TYPES if messages else ())}),
        b"".join(_hashes({message.sender for message in messages} | {event.source for event in events})),
        b"".join(_hashes({entry.scope for entry in both})),
        b"".join(_hashes({entry.correlation_id for entry in both})),
    )


def add(tx: Transaction, row: Row) -> None:
    tx.run("INSERT INTO log_index VALUES (?, ?, ?, ?, ?) ON CONFLICT (last) DO NOTHING", *row)


def first_worth_reading(
    reader: Reader, first: int, wants_type: Callable[[str], bool], needs: Mapping[str, Collection[str]]
) -> int:
    """The first seq from `first` on that may match. `needs` has values for `sources`, `scopes` or `correlations`."""
    wanted = [_hashes(values) for values in needs.values()]
    query = f"SELECT {', '.join(['last', 'types', *needs])} FROM log_index WHERE last >= ? ORDER BY last LIMIT ?"
    limit = 1
    while rows := reader.all(query, first, limit):
        for last, types, *found in rows:
            has_values = all(
                any(map(listed.__contains__, hashes)) for listed, hashes in zip(found, wanted, strict=True)
            )
            if has_values and any(map(wants_type, json.decode(types))):
                return first
            first = last + 1
        limit = 256
    return first


def _hashes(values: Iterable[str | None]) -> list[bytes]:
    return [crc32(value.encode()).to_bytes(4) for value in values if value is not None]
