"""A TCP proxy on loopback that can break the link in the ways that networks do."""

import asyncio
from contextlib import suppress
from itertools import count


class Proxy:
    """`async with Proxy(port) as proxy`, then connect to `proxy.url`. Several ports take connections in turn.

    Attributes:
        swallow: Directions ("up" is towards the node) in which bytes vanish, with no close.
        refusing: New connections are closed at once.
    """

    def __init__(self, target_port, *more_ports):
        self.target_port = target_port
        self._more_ports = more_ports
        self._turns = count()
        self.swallow = set()
        self.refusing = False
        self._writers = set()
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"ws://127.0.0.1:{self.port}/map"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.refusing = True
        self.swallow.clear()
        self.cut()
        await asyncio.gather(*self._tasks)

    def cut(self):
        """Reset every connection."""
        for writer in self._writers:
            writer.transport.abort()

    def _next_port(self):
        ports = (self.target_port, *self._more_ports)
        return ports[next(self._turns) % len(ports)]

    async def _serve(self, client_reader, client_writer):
        self._tasks.add(task := asyncio.current_task())
        writers = {client_writer}
        self._writers |= writers
        with suppress(OSError):
            if not self.refusing:
                node_reader, node_writer = await asyncio.open_connection("127.0.0.1", self._next_port())
                writers.add(node_writer)
                self._writers |= writers
                await asyncio.gather(
                    self._pump(client_reader, node_writer, "up"), self._pump(node_reader, client_writer, "down")
                )
        for writer in writers:
            writer.transport.abort()
        self._writers -= writers
        self._tasks.discard(task)

    async def _pump(self, reader, writer, direction):
        with suppress(OSError):
            while data := await reader.read(2**16):
                if direction not in self.swallow and not writer.is_closing():
                    writer.write(data)
                    await writer.drain()
        if direction not in self.swallow:
            writer.close()
