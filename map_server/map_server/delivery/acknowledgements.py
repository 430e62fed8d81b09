"""Holds back the result of an `acknowledged` send until every recipient has confirmed."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from msgspec import json

from map_schemas.errors import DeliveryFailed, NotResponding
from map_schemas.messages import SendResult
from map_server.delivery import dead_letters, mailbox
from map_server.delivery.posting import Posting, rank_of, receipt_of
from map_server.ids import now_ms
from map_server.log.entries import Chunk, EventEntry, MessageEntry
from map_server.storage.store import Store
from map_server.storage.transaction import Reader


class Acknowledgements:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._watchers: defaultdict[str, list[asyncio.Event]] = defaultdict(list)
        # For a job, who confirmed it: it may have moved since it was sent.
        self._confirmed_by: dict[str, list[str]] = {}
        store.follow(self._follow)

    def _follow(self, chunk: Chunk) -> None:
        if not self._watchers:
            return
        for entry in chunk.entries:
            if type(entry) is MessageEntry and entry.again and entry.id in self._watchers:
                self._confirmed_by.setdefault(entry.id, []).extend(entry.delivered)
                self._wake(entry.id)
            elif type(entry) is EventEntry and entry.type == dead_letters.FAILED_EVENT:
                self._wake(json.decode(entry.data)["messageId"])

    def _wake(self, message_id: str) -> None:
        for changed in self._watchers.get(message_id, ()):
            changed.set()

    async def wait(self, posting: Posting, posted: asyncio.Future[SendResult]) -> SendResult:
        result = await posted
        message_id, changed = result.message_id, asyncio.Event()
        assert posting.entry.expires_at is not None
        self._watchers[message_id].append(changed)
        try:
            while True:
                changed.clear()
                waiting, failures = await self._store.read(_fate, posting, result)
                left = (posting.entry.expires_at - now_ms()) / 1000
                late = waiting if left <= 0 else [name for name, why in failures.items() if why == "expired"]
                if late:
                    raise NotResponding(f"timed out: {late[0]!r} did not confirm", messageId=message_id, waiting=late)
                if failed := {name: why for name, why in failures.items() if name not in (result.failed or ())}:
                    raise DeliveryFailed(f"delivery failed: {failed}", messageId=message_id, failed=failed)
                if not waiting:
                    moved_to = self._confirmed_by.get(message_id) if posting.entry.pool else None
                    return SendResult(message_id, moved_to or result.queued or [], None, result.failed)
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), left)
        finally:
            self._watchers[message_id].remove(changed)
            if not self._watchers[message_id]:
                del self._watchers[message_id]
                self._confirmed_by.pop(message_id, None)


def _fate(reader: Reader, posting: Posting, result: SendResult) -> tuple[list[str], dict[str, str]]:
    """Who has yet to confirm, and for whom it failed. The tables say, so a repeated send can ask too."""
    entry, seq = posting.entry, posting.seq
    if not seq and posting.key and (receipt := receipt_of(reader, entry.sender, posting.key)):
        seq = receipt.seq
    slots = [(name, rank_of(entry, name), seq) for name in [*(result.queued or ()), *filter(None, [entry.pool])]]
    waiting = mailbox.still_waiting(reader, slots)
    if entry.pool and not waiting:
        waiting = reader.column("SELECT recipient FROM mailbox WHERE pool <> recipient AND seq = ?", seq)
    return waiting, dead_letters.reasons(reader, result.message_id)
