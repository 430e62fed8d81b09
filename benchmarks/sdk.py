"""Our SDK at both ends of our node, beside the official client at both ends of the official server.

The server has one core, and one process with all the clients the other.
"""

import asyncio
import os
import subprocess
import time
from contextlib import AsyncExitStack
from statistics import median

from benchmarks.compare import GENERATOR_CORE, LOADGEN, official_server, our_node
from map_sdk import connect

SECONDS, RUNS = 4, 3
PAYLOAD = {"text": "x" * 245}


async def load(url, token, delivery, pairs, in_flight):
    received, running = 0, True

    async def note(message):
        nonlocal received
        received += bool(message.payload["text"])

    async def keep_sending(sender, to):
        while running:
            await sender.send(to, PAYLOAD, delivery=delivery)

    async with AsyncExitStack() as stack, asyncio.TaskGroup() as sends:
        for pair in range(pairs):
            names = (f"sender-{pair}", f"receiver-{pair}")
            sender, receiver = [await stack.enter_async_context(connect(url, token=token, name=n)) for n in names]
            receiver.on_message(note)
            for _ in range(in_flight):
                sends.create_task(keep_sending(sender, receiver.id))
        await asyncio.sleep(1)
        before, began = received, time.perf_counter()
        await asyncio.sleep(SECONDS)
        running = False
        return (received - before) / (time.perf_counter() - began)


def ours(delivery, *shape):
    with our_node() as target:
        return asyncio.run(load(target[1], target[-1], delivery, *shape))


def official(*shape):
    with official_server() as target:
        command = [*GENERATOR_CORE, "node", "official-client.mjs", target[1], *map(str, shape), str(SECONDS)]
        return float(subprocess.check_output(command, cwd=LOADGEN))


def main():
    os.sched_setaffinity(0, {1})
    for shape in ((10, 32), (1, 1)):
        theirs = median(official(*shape) for _ in range(RUNS))
        for delivery in ("fire-and-forget", "guaranteed"):
            mine = median(ours(delivery, *shape) for _ in range(RUNS))
            label = f"{shape[0]} pairs, {shape[1]} in flight, {delivery}"
            print(f"{label}: {mine:,.0f} a second, {mine / theirs:.1f}x the official {theirs:,.0f}")


if __name__ == "__main__":
    main()
