import argparse
import asyncio
from pathlib import Path

from benchmarks.memory import conversations, mem0_rival, quality, scale

PARTS = ("text", "default", "mem0", "routing", "100k", "1m")


async def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-memory DATA=path ARGS=", description="Measure agent memory.")
    parser.add_argument("data", type=Path, help="conversations with questions; docs/memory.md gives the form")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    arguments = parser.parse_args()
    data, parts = conversations.load(arguments.data), arguments.only
    if "text" in parts:
        await quality.measure(data, "none")
    ours = await quality.measure(data, "onnx") if "default" in parts else None
    if "mem0" in parts:
        theirs = mem0_rival.measure(data)
        if ours:
            print(
                f"  mapnode stores at {ours.stores_per_second / theirs.stores_per_second:.1f} times its rate"
                f" one at a time and {ours.pipelined_per_second / theirs.stores_per_second:.0f} times pipelined,"
                f" and searches in {ours.search_ms / theirs.search_ms:.2f} of its time"
            )
    if "routing" in parts:
        await scale.routing_during_import(data)
    if "100k" in parts:
        await scale.query_time(data, agents=1, each=100_000)
    if "1m" in parts:
        await scale.query_time(data, agents=100, each=10_000)


asyncio.run(main())
