"""Recall, and the speed of storing and searching at the size of one conversation."""

import asyncio
import time
from statistics import mean
from typing import NamedTuple

from benchmarks.memory.conversations import Conversation, recall
from benchmarks.memory.measuring import fresh_node, millis, timed, until_embedded
from map_sdk import connect


class Speed(NamedTuple):
    stores_per_second: float
    search_ms: float
    pipelined_per_second: float = 0


def report(
    name: str, conversations: list[Conversation], answers: list[list[int]], stores: list[float], searches: list[float]
) -> Speed:
    speed = Speed(1 / mean(stores), 1000 * mean(searches))
    print(
        f"{name}: recall@5 {recall(conversations, answers, 5):.1f}, recall@10 {recall(conversations, answers, 10):.1f}"
        f" over {len(answers)} questions; {speed.stores_per_second:.0f} stores/s one at a time;"
        f" search {speed.search_ms:.1f} ms mean, {millis(searches, 95):.1f} ms p95"
    )
    return speed


async def measure(conversations: list[Conversation], embedder: str) -> Speed:
    stores: list[float] = []
    searches: list[float] = []
    with fresh_node(embedder) as node:
        async with await connect(node.url, token=node.agent_token, name="bench") as agent:
            memory = agent.memory
            await memory.store("The first use loads the model.")
            await until_embedded(agent)
            began, positions = time.perf_counter(), {}
            for number, conversation in enumerate(conversations):
                for position, turn in enumerate(conversation.turns):
                    positions[await timed(memory.store(**turn, agent_id=f"reader-{number}"), stores)] = position
            for number in range(len(conversations)):
                await until_embedded(agent, f"reader-{number}")
            embedded = len(positions) / (time.perf_counter() - began)
            answers = []
            for number, conversation in enumerate(conversations):
                for question in conversation.questions:
                    found = await timed(memory.query(question.text, limit=10, agent_id=f"reader-{number}"), searches)
                    answers.append([positions[item.id] for item in found])
            name = "mapnode, no embedder" if embedder == "none" else "mapnode, default model"
            speed = report(name, conversations, answers, stores, searches)
            began = time.perf_counter()
            for conversation in conversations:
                await asyncio.gather(*(memory.store(**turn) for turn in conversation.turns))
            pipelined = len(positions) / (time.perf_counter() - began)
    print(f"  {pipelined:.0f} stores/s pipelined" + (f"; {embedded:.0f} embedded/s" if embedder != "none" else ""))
    return speed._replace(pipelined_per_second=pipelined)
