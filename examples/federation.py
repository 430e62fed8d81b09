"""Two systems pair, one delegates a task to the other, and what is sent during an outage arrives afterwards."""

import asyncio
import subprocess

from scratch_node import MAPNODE, Node, scratch_node

from map_sdk import Message, connect


def run(node: Node, *arguments: str) -> str:
    shown = " ".join(argument if len(argument) < 40 else f"{argument[:20]}..." for argument in arguments)
    print(f"\n{node.name}$ mapnode {shown}", flush=True)
    command = [*MAPNODE, *arguments, "--data", node.folder]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


async def count_words(message: Message) -> int:
    print(f"  counter got {message.payload['text']!r} from {message.sender[:24]}...")
    return len(message.payload["text"].split())


async def work(alpha: Node, beta: Node) -> None:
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
        print(run(alpha, "peer", "list"))

        print("\nbeta starts again and catches up:")
        beta.start()
        async with connect(data=beta.folder, **counter) as worker:
            for _ in range(3):
                await count_words(await worker.receive(timeout=30))
        print(run(alpha, "peer", "list"))


def main() -> None:
    with scratch_node("alpha") as alpha, scratch_node("beta") as beta:
        invite = run(alpha, "peer", "invite", "beta")
        print(run(beta, "peer", "join", invite, "--expose", "tagged:public"))
        asyncio.run(work(alpha, beta))


if __name__ == "__main__":
    main()
