"""A plain WebSocket client that knows nothing of the SDK, to test what is on the wire."""

import asyncio
import json
from contextlib import closing
from http.client import HTTPConnection
from itertools import count

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

PATIENCE = 20


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error)
        self.code, self.message, self.data = error["code"], error["message"], error.get("data")


async def until(probe, patience=PATIENCE):
    """Wait for `probe`, plain or async, to give something true."""
    async with asyncio.timeout(patience):
        while True:
            found = probe()
            if found := await found if asyncio.iscoroutine(found) else found:
                return found
            await asyncio.sleep(0.01)


async def refused(call):
    """The error that a call is answered with."""
    try:
        result = await call
    except Refused as error:
        return error
    raise AssertionError(f"expected an error, got {result}")


async def http_get(port, path, **headers):
    """The status and the body."""

    def get():
        with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    return await asyncio.to_thread(get)


class Wire:
    """`frames` holds all that the node has sent, parsed; `texts` the same as it came."""

    @classmethod
    async def open(cls, url, **options):
        self = cls()
        self.socket = await connect(url, max_size=None, proxy=None, close_timeout=1, **options)
        self.frames, self.texts, self._ids, self._waiting = [], [], count(1_000_000), {}
        self._reader = asyncio.create_task(self._read())
        return self

    async def _read(self):
        try:
            async for text in self.socket:
                frame = json.loads(text)
                self.texts.append(text)
                self.frames.append(frame)
                waiter = self._waiting.pop(frame.get("id"), None) if isinstance(frame, dict) else None
                if waiter and not waiter.cancelled():
                    waiter.set_result(frame)
        except ConnectionClosed:
            pass

    async def call(self, method, params=None, /, **fields):
        request_id = next(self._ids)
        waiter = self._waiting[request_id] = asyncio.get_running_loop().create_future()
        await self.send({"jsonrpc": "2.0", "id": request_id, "method": method, "params": (params or {}) | fields})
        reply = await asyncio.wait_for(waiter, PATIENCE)
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["result"]

    async def notify(self, method, **params):
        await self.send({"jsonrpc": "2.0", "method": method, "params": params})

    async def send(self, frame):
        await self.socket.send(frame if isinstance(frame, str | bytes) else json.dumps(frame), text=True)

    async def exchange(self, frame):
        """Send a frame, and return the next one that comes."""
        seen = len(self.frames)
        await self.send(frame)
        await until(lambda: len(self.frames) > seen)
        return self.frames[seen]

    async def settle(self):
        """Whatever the node has done so far has arrived once this returns."""
        await self.call("map/replay", fromTimestamp=2**50)
        await self.call("map/session/list")

    def notifications(self, method):
        return [frame["params"] for frame in self.frames if isinstance(frame, dict) and frame.get("method") == method]

    @property
    def messages(self):
        return [params["message"] for params in self.notifications("map/message")]

    @property
    def payloads(self):
        return [message.get("payload") for message in self.messages]

    @property
    def events(self):
        return [params["event"] for params in self.notifications("map/event")]

    async def replay(self, **wanted):
        """Every past event that this connection may see."""
        events = []
        while True:
            after = {"afterEventId": events[-1]["id"]} if events else {}
            page = await self.call("map/replay", after, filter=wanted, limit=1000)
            events += [item["event"] for item in page["events"]]
            if not page["hasMore"]:
                return events

    async def closed(self):
        """Wait for the node to close the socket; gives the close code."""
        await asyncio.wait_for(asyncio.shield(self._reader), PATIENCE)
        return self.socket.close_code

    async def drop(self):
        """Cut the socket without a word."""
        self.socket.transport.abort()
        await self._reader
