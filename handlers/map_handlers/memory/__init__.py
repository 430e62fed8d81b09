"""Agent memory: the `x-memory/*` methods."""

from collections.abc import AsyncIterator

from map_handlers.memory.settings import MemorySettings
from map_server.extension import Extension
from map_server.node import Node

extension = Extension("memory", settings=MemorySettings)


@extension.lifespan
async def run(node: Node) -> AsyncIterator[None]:
    node.provide(node.service(MemorySettings).summaries)
    yield
