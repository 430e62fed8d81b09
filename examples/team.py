"""A coordinator and three workers count words. `make demo` runs it, on a node of its own.

Each worker is a child of the coordinator and runs as its own process, with a credential that is good for it alone.
"""

import asyncio
import os
import sys
from collections import Counter

from scratch_node import scratch_node

from map_sdk import Message, connect

TEXTS = [
    "the node routes the messages",
    "the agents do the work",
    "the log keeps the messages",
    "one job goes to one worker",
    "the work moves if a worker dies",
    "the agents barely notice a restart",
]


async def work() -> None:
    # MAP_URL and MAP_TOKEN are in the environment too.
    async with connect(agent_id=os.environ["MAP_AGENT_ID"]) as worker:

        @worker.on_message
        async def count_words(job: Message) -> Counter[str]:
            await asyncio.sleep(0.1)
            return Counter(job.payload.split())

        await worker.send({"parent": True}, "ready")
        await worker.run_forever()


async def coordinate(folder: str) -> None:
    async with connect(data=folder, name="coordinator") as coordinator:
        children = [await coordinator.spawn(f"worker-{n}", role="worker", credential_minutes=10) for n in (1, 2, 3)]
        processes = [
            await asyncio.create_subprocess_exec(sys.executable, __file__, "work", env=os.environ | child.env)
            for child in children
        ]
        for _ in children:
            print(f"{(await coordinator.receive(timeout=30)).sender} is ready")

        answers = await asyncio.gather(*(coordinator.request({"role": "worker"}, text, pick="one") for text in TEXTS))
        total: Counter[str] = Counter()
        for text, answer in zip(TEXTS, answers, strict=True):
            print(f"{answer.sender} counted: {text}")
            total.update(answer.payload)
        print("Most common:", total.most_common(3))

        for child, process in zip(children, processes, strict=True):
            await coordinator.stop(child.id)
            assert await process.wait() == 0
        assert total == Counter(" ".join(TEXTS).split())


if __name__ == "__main__":
    if sys.argv[1:] == ["work"]:
        asyncio.run(work())
    else:
        with scratch_node() as node:
            asyncio.run(coordinate(node.folder))
