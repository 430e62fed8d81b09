"""Two systems pair, one delegates a task to the other, and what is sent during an outage arrives afterwards."""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from map_sdk import Message, connect

MAPNODE = [sys.executable, "-m", "map_cli"]


class System:
    """A node in a process of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.port = folder, "0"

    def __enter__(self) -> "System":
        flags = ["--data", str(self.folder), "--system-id", self.folder.name, "--port", self.port]
        self.process = subprocess.Popen([*MAPNODE, "serve", *flags, "--log-level", "error"], stdout=subprocess.PIPE)
        assert self.process.stdout is not None and self.process.stdout.readline(), "the node did not start"
        url = json.loads((self.folder / "running.json").read_text())["url"]
        self.port = url.rpartition(":")[2].partition("/")[0]
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.terminate()
        self.process.wait()

    def run(self, *arguments: str) -> str:
        shown = " ".join(argument if len(argument) < 40 else f"{argument[:20]}..." for argument in arguments)
        print(f"\n{self.folder.name}$ mapnode {shown}", flush=True)
        command = [*MAPNODE, *arguments, "--data", str(self.folder)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


async def count_words(message: Message) -> int:
    print(f"  counter got {message.payload['text']!r} from {message.sender[:24]}...")
    return len(message.payload["text"].split())


async def work(alpha: System, beta: System) -> None:
    counter = {"name": "counter", "role": "worker", "metadata": {"tags": ["public"]}}
    async with connect(data=alpha.folder, name="planner") as planner:
        async with connect(data=beta.folder, **counter) as worker, connect(data=beta.folder, name="bookkeeper"):
            worker.on_message(count_words)
            print("\nOf beta's agents, alpha sees:", [agent.id for agent in await planner.federation.agents("beta")])
            print("\nThe planner, whom alpha does not expose, delegates a task:")
            answer = await planner.request({"system": "beta", "role": "worker"}, {"text": "two systems one team"})
            print(f"  {answer.sender} answered {answer.payload}")

        print("\nbeta is killed, and the planner goes on sending.")
        beta.process.kill()
        beta.process.wait()
        for number in (1, 2, 3):
            await planner.send("map://beta/counter", {"text": f"sent during the outage, number {number}"})
        print(alpha.run("peer", "list"))

        print("\nbeta starts again and catches up:")
        with beta:
            async with connect(data=beta.folder, **counter) as worker:
                for _ in range(3):
                    await count_words(await worker.receive(timeout=30))
            print(alpha.run("peer", "list"))


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        System(Path(scratch, "alpha")) as alpha,
        System(Path(scratch, "beta")) as beta,
    ):
        invite = alpha.run("peer", "invite", "beta")
        print(beta.run("peer", "join", invite, "--expose", "tagged:public"))
        asyncio.run(work(alpha, beta))


if __name__ == "__main__":
    main()
