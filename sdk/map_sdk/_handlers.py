"""Runs a message handler: off the read loop, one message at a time, and open to steering."""

from __future__ import annotations

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from map_schemas.errors import MapError
from map_schemas.messages import STEERING_RANK
from map_sdk._inbox import Inbox
from map_sdk.message import Message

logger = logging.getLogger("map_sdk")

_FIRST_RETRY_SECONDS = 0.05
_FINISH_SECONDS = 2

_turn: ContextVar[asyncio.Event | None] = ContextVar("map_sdk_turn", default=None)
_handling: ContextVar[Message | None] = ContextVar("map_sdk_handling", default=None)


def let_next_start() -> None:
    """A handler that is about to await an answer gives up its turn: the answer may depend on a later message."""
    if turn := _turn.get():
        turn.set()


def in_own_thread(work: Callable[[Any], Any], argument: object) -> asyncio.Future[Any]:
    """Not in a pool, which handlers that wait for each other would exhaust, and which Ctrl-C has to wait for."""
    done: Future[Any] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work(argument))
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return asyncio.wrap_future(done)


class Handlers:
    def __init__(self, inbox: Inbox, handler: Callable[[Any], Any], attempts: int) -> None:
        self._inbox = inbox
        self._handler = handler
        self._is_async = inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__)
        self._attempts = attempts
        self._running: dict[Message, asyncio.Task[None]] = {}
        self._injected: dict[Message, list[Message]] = {}
        inbox.steer = self._steer
        self._task = asyncio.create_task(self._serve())

    async def stop(self) -> None:
        """Give running handlers a moment to finish. Those that do not are cancelled, and their messages come again."""
        self._task.cancel()
        if (own := _handling.get()) in self._running:
            own.ack()  # A handler that closes the connection is done with its message.
        others = [task for message, task in self._running.items() if message is not own]
        if others:
            await asyncio.wait(others, timeout=_FINISH_SECONDS)
        for task in others:
            task.cancel()
        await asyncio.wait([self._task, *others], timeout=_FINISH_SECONDS)

    async def _serve(self) -> None:
        with suppress(MapError):  # The inbox has ended; `run_forever` tells why.
            while True:
                message, turn = await self._inbox.take(), asyncio.Event()
                self._running[message] = task = asyncio.create_task(self._handle(message, turn))
                task.add_done_callback(partial(self._ended, message, turn))
                await turn.wait()

    def _steer(self, steering: Message) -> bool:
        if steering.steering == "interrupt":
            for message, task in self._running.items():
                if not message.interrupted:
                    message.interrupted = True
                    if self._is_async:
                        task.cancel()
            return False
        working_on = next((message for message in reversed(self._running) if not message.interrupted), None)
        if working_on is not None:
            working_on._injections.put_nowait(steering)
            self._injected.setdefault(working_on, []).append(steering)
        return working_on is not None

    async def _handle(self, message: Message, turn: asyncio.Event) -> None:
        _turn.set(turn)
        _handling.set(message)
        for attempt in range(1, self._attempts + 1):
            try:
                answer = await self._call(message)
            except Exception as error:
                if message.interrupted:
                    return
                if attempt < self._attempts:
                    logger.warning("the handler failed on %s, and will try again: %r", message.id, error)
                    await asyncio.sleep(_FIRST_RETRY_SECONDS * 2 ** min(attempt - 1, 6))
                    continue
                logger.exception("the handler failed on %s from %s, and gave up", message.id, message.sender)
                message.reject(f"{type(error).__name__}: {error}")
            else:
                await self._answer(message, answer)
            return

    async def _call(self, message: Message) -> Any:
        if self._is_async:
            return await self._handler(message)
        from map_sdk.blocking import BlockingMessage, Bridge

        bridged = BlockingMessage(message, Bridge(asyncio.get_running_loop()))
        answer = await in_own_thread(self._handler, bridged)
        return await answer if inspect.isawaitable(answer) else answer

    async def _answer(self, message: Message, answer: Any) -> None:
        """Sent apart from the handler, so that a failure to reply does not make it do the work again."""
        if answer is None or not message.expects_response or message.interrupted:
            return
        try:
            await message.reply(answer)
        except (MapError, TypeError) as error:
            logger.warning("the answer to %s could not be sent: %s", message.id, error)
            message.reject(f"the answer could not be sent: {error}")

    def _ended(self, message: Message, turn: asyncio.Event, task: asyncio.Task[None]) -> None:
        del self._running[message]
        injected = self._injected.pop(message, ())
        untaken = message.take_injections() if injected else []
        for injection in untaken:
            self._inbox.enqueue(injection, STEERING_RANK)
        if task.cancelled() and not message.interrupted and not self._task.done() and not self._task.cancelling():
            message.reject("its handler was cancelled")
        elif message.interrupted or not task.cancelled():
            if message.interrupted:
                self._inbox.reject(message.id, "interrupted", None)
            for done in (message, *(injection for injection in injected if injection not in untaken)):
                done.ack()
        turn.set()
