"""Our SDK at both ends of our node, beside the official client at both ends of the official server.

The server has one core, and one process with all the clients the other.
"""

import asyncio
import json
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from statistics import median

from benchmarks.compare import GENERATOR_CORE, LOADGEN, official_server, our_node
from map_sdk import connect

SECONDS, RUNS = 3, 3
_random = random.Random(1)
SMALL = {"text": "x" * 245}
LARGE = {"text": "rows", "rows": [{"id": n, "score": _random.random(), "tag": f"{n**5:x}"} for n in range(1100)]}


class Tally:
    def __init__(self):
        self.received, self.running = 0, True

    def note(self, message):
        self.received += bool(message.payload["text"])

    async def note_async(self, message):
        self.received += bool(message.payload["text"])

    def rate(self):
        time.sleep(1)
        before, began = self.received, time.perf_counter()
        time.sleep(SECONDS)
        self.running = False
        return (self.received - before) / (time.perf_counter() - began)


async def load_async(join, style, delivery, pairs, in_flight, payload):
    tally = Tally()

    async def keep_sending(sender, to):
        while tally.running:
            await sender.send(to, payload, delivery=delivery)

    async with AsyncExitStack() as stack, asyncio.TaskGroup() as sends:
        for pair in range(pairs):
            sender, receiver = [await stack.enter_async_context(join(f"{end}-{pair}")) for end in ("from", "to")]
            receiver.on_message(tally.note_async if style == "async" else tally.note)
            for _ in range(in_flight):
                sends.create_task(keep_sending(sender, receiver.id))
        return await asyncio.to_thread(tally.rate)


def load_blocking(join, delivery, pairs, in_flight, payload):
    tally = Tally()

    def keep_sending(sender, to):
        while tally.running:
            sender.send(to, payload, delivery=delivery)

    with ExitStack() as stack, ThreadPoolExecutor(pairs * in_flight) as threads:
        sends = []
        for pair in range(pairs):
            sender, receiver = [stack.enter_context(join(f"{end}-{pair}")) for end in ("from", "to")]
            receiver.on_message(tally.note)
            sends += [threads.submit(keep_sending, sender, receiver.id) for _ in range(in_flight)]
        rate = tally.rate()
        for send in sends:
            send.result()
        return rate


def ours(style, *load):
    with our_node() as target:

        def join(name):
            return connect(target[1], token=target[-1], name=name)

        return load_blocking(join, *load) if style == "blocking" else asyncio.run(load_async(join, style, *load))


def official(pairs, in_flight, payload):
    with official_server() as target:
        command = [*GENERATOR_CORE, "node", "official-client.mjs", target[1], str(pairs), str(in_flight), str(SECONDS)]
        return float(subprocess.check_output(command, cwd=LOADGEN, input=json.dumps(payload).encode()))


def main():
    os.sched_setaffinity(0, {1})
    print(f"{'a second':<50}{'fire-and-forget':>16}{'guaranteed':>12}{'official':>10}")
    for styles, *shape in (
        (("async", "plain handler"), 10, 32, SMALL),
        (("async", "blocking"), 1, 1, SMALL),
        (("async", "blocking"), 4, 1, LARGE),
    ):
        theirs = median(official(*shape) for _ in range(RUNS))
        size = len(json.dumps(shape[2], separators=(",", ":")))
        for style in styles:
            rates = [median(ours(style, way, *shape) for _ in range(RUNS)) for way in ("fire-and-forget", "guaranteed")]
            label = f"{shape[0]} pair(s), {shape[1]} in flight, {size:,} B, {style}"
            print(f"{label:<50}{rates[0]:>16,.0f}{rates[1]:>12,.0f}{theirs:>10,.0f}", flush=True)


if __name__ == "__main__":
    main()
