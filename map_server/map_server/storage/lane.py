"""Work that is done in bulk: all the items of one commit share a call, and a future."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec import Struct

from map_server.storage.transaction import Transaction

T = TypeVar("T")
R = TypeVar("R")

# A function for the next commit, and the future of its outcome.
Work = tuple[Callable[[Transaction], Any], asyncio.Future[Any]]


class Ticket(Struct, Generic[R], gc=False):
    """One item's place among the outcomes. Await it for its own."""

    outcomes: asyncio.Future[Sequence[R | Exception]]
    place: int

    def __await__(self) -> Generator[Any, None, R]:
        outcome = (yield from asyncio.shield(self.outcomes).__await__())[self.place]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class Lane(Generic[T, R]):
    """`work` returns an outcome for each item, in order. An exception among them is raised to that item's sender.

    Attributes:
        turn: The number of the batch that is being gathered.
        finished: The number of the last batch whose outcomes are known.
    """

    def __init__(
        self,
        work: Callable[[Transaction, list[T]], Sequence[R | Exception]],
        note_work: Callable[[int, bool], None],
        lazy: bool,
    ) -> None:
        self.turn = 1
        self.finished = 0
        self._work = work
        self._note_work = note_work
        self._lazy = lazy
        self._gather_anew()

    def submit(self, item: T, size: int = 0) -> Ticket[R]:
        self._items.append(item)
        self._note_work(size, self._lazy)
        return Ticket(self._outcomes, len(self._items) - 1)

    def take(self) -> list[Work]:
        if not self._items:
            return []
        items, outcomes = self._items, self._outcomes
        self.turn += 1
        self._gather_anew()
        return [(lambda tx: self._work(tx, items), outcomes)]

    def _gather_anew(self) -> None:
        self._items: list[T] = []
        self._outcomes: asyncio.Future[Sequence[R | Exception]] = asyncio.get_running_loop().create_future()
        self._outcomes.add_done_callback(partial(self._finish, self.turn))

    def _finish(self, turn: int, outcomes: asyncio.Future[Any]) -> None:
        self.finished = turn
        outcomes.exception()  # Seen, even if all who sent items have gone.
