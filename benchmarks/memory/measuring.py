"""What the parts of the benchmark share."""

import asyncio
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from map_sdk import Client
from tests.support.process import NodeProcess

T = TypeVar("T")


@contextmanager
def fresh_node(embedder: str = "onnx") -> Iterator[NodeProcess]:
    environment = {"MAPNODE_MEMORY_EMBEDDER_KIND": embedder}
    with TemporaryDirectory() as scratch, NodeProcess(Path(scratch, "node"), env=environment) as node:
        yield node


async def timed(work: Awaitable[T], seconds: list[float]) -> T:
    began = time.perf_counter()
    result = await work
    seconds.append(time.perf_counter() - began)
    return result


def millis(seconds: Sequence[float], percentile: int) -> float:
    return 1000 * sorted(seconds)[len(seconds) * percentile // 100]


async def until_embedded(client: Client, agent_id: str | None = None) -> None:
    while (
        stats := await client.memory.stats(agent_id=agent_id)
    ).pending_embeddings or stats.embedder.state == "loading":
        if stats.embedder.problem:
            raise SystemExit(f"the embedder is unavailable: {stats.embedder.problem}")
        await asyncio.sleep(0.2)
