"""The commands, from start to exit, and the MCP bridge's tools over stdio: on a small system and on a large one.

Memory is searched by text alone, so that no model is fetched; `make bench-memory` times the embedder.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

from mcp import Client, StdioServerParameters

from map_sdk import connect
from tests.support.process import MAPNODE, NodeProcess, clean_environment


class Size(NamedTuple):
    agents: int
    payload: int
    memories: int
    documents: int
    dead_letters: int
    artifact: int


SIZES = {"small": Size(1, 100, 1, 1, 1, 100), "large": Size(5000, 8_000_000, 5000, 200, 1000, 1_000_000)}
WORDS = [f"word{number}" for number in range(3000)]


def prose(chance, words):
    return " ".join(chance.choices(WORDS, k=words))


class Bench:
    def __init__(self, node, size, runs, only):
        self.node, self.size, self.runs, self.only = node, size, runs, only
        self.scratch, self.chance, self.numbers = node.folder.parent, random.Random(0), count()
        self.payload = prose(self.chance, size.payload // 8)[: size.payload]
        self.figures = {}

    async def time(self, label, action, before=None):
        if self.only in label:
            times = []
            for _ in range(self.runs):
                if before:
                    await before()
                began = time.perf_counter()
                await action()
                times.append(time.perf_counter() - began)
            self.figures[label] = median(times)

    async def fill(self, boss):
        for start in range(0, self.size.agents, 100):
            numbers = range(start, min(start + 100, self.size.agents))
            await asyncio.gather(
                *(boss.spawn(f"a{n}", role="worker", description=prose(self.chance, 8)) for n in numbers)
            )
        await boss.memory.store_many(prose(self.chance, 20) for _ in range(self.size.memories))
        (self.scratch / "documents").mkdir()
        for number in range(self.size.documents):
            sections = (f"# {prose(self.chance, 3)}\n\n{prose(self.chance, 100)}\n\n" for _ in range(5))
            (self.scratch / f"documents/{number}.md").write_text("".join(sections))
        lines = (json.dumps({"content": prose(self.chance, 20)}) for _ in range(self.size.memories))
        (self.scratch / "memories.jsonl").write_text("\n".join(lines))

    async def mapnode(self, *arguments, given=""):
        pipe, environment = asyncio.subprocess.PIPE, clean_environment(MAPNODE_DATA=str(self.node.folder))
        process = await asyncio.create_subprocess_exec(
            *MAPNODE, *map(str, arguments), stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd=self.scratch
        )
        _, problem = await process.communicate(given.encode())
        assert process.returncode == 0, problem

    async def commands(self, boss):
        def command(label, *arguments, given="", before=None):
            def run():  # A # makes a name new at each run.
                fresh = str(next(self.numbers))
                return self.mapnode(*(str(word).replace("#", fresh) for word in arguments), given=given)

            return self.time(f"mapnode {label}", run, before)

        async def fail_messages():
            async with connect(data=self.node.folder, name="refuser") as refuser:
                await asyncio.gather(*(boss.send("refuser", n) for n in range(self.size.dead_letters)))
                for _ in range(self.size.dead_letters):
                    (await refuser.receive(30)).reject("no")

        await command("--help", "--help")
        await command("status", "status")
        await command("agents", "agents")
        await command("agents --json", "agents", "--json")
        await command("tail --since", "tail", "--since", "1h", "-n", self.size.agents)
        await command("send", "send", "echo", "-", given=self.payload)
        await command("send --wait", "send", "echo", "-", "--wait", "60s", given=self.payload)
        await command("call", "call", "map/send", "-", given=json.dumps({"to": "echo", "payload": self.payload}))
        await command("token create", "token", "create", "t#")
        await command("memory search", "memory", "search", prose(self.chance, 4))
        await command("memory export", "memory", "export", "--agent", "boss")
        await command("memory import", "memory", "import", "memories.jsonl", "--agent", "i#")
        await command("memory ingest", "memory", "ingest", "documents", "--agent", "d#")
        await command("dead-letters discard", "dead-letters", "discard", "--all", before=fail_messages)
        await command("backup", "backup", "backup-#.tar")

    def bridge(self):
        arguments = [*MAPNODE[1:], "mcp", "--name", "host", "--data", str(self.node.folder)]
        environment = {"OTEL_SDK_DISABLED": "true", "XDG_CACHE_HOME": str(self.scratch / "cache")}
        return Client(StdioServerParameters(command=sys.executable, args=arguments, env=environment))

    async def tools(self, boss):
        async def start():
            async with self.bridge() as client:
                await client.list_tools()

        await self.time("mcp: start, list the tools, end", start)
        async with self.bridge() as host:

            async def call(name, /, **arguments):
                result = await host.call_tool(name, arguments)
                assert not result.is_error, result.content
                return json.loads(result.content[0].text)

            def tool(name, label="", before=None, /, **arguments):
                return self.time(f"mcp: {name}{label}", lambda: call(name, **arguments), before)

            async def read_whole():
                [part] = (await call("wait_for_messages"))["messages"]
                while "more" in part:
                    part = await call("read_more", more=part["more"])

            def send_to_host():
                return boss.send("host", self.payload)

            await call("join_scope", scope="team")
            await tool("find_agents")
            await tool("find_agents", " by text", text=WORDS[7])
            await tool("send", to="echo", message=self.payload)
            await tool("ask", to="echo", question=self.payload)
            await tool("wait_for_messages", "", send_to_host)
            await self.time("mcp: wait_for_messages, and read_more to the end", read_whole, send_to_host)
            await tool("remember", content=prose(self.chance, 20))
            await self.mapnode("memory", "import", "memories.jsonl", "--agent", "host")
            await tool("recall", query=prose(self.chance, 4))
            at = {"council_id": (await boss.councils.create("Bench", core_roles=["lead"])).council_id}
            await call("claim_role", **at, role="lead")
            await tool("submit_artifact", **at, name="a.md", content=self.payload[: self.size.artifact])
            await tool("councils", **at)

    async def run(self):
        folder = self.node.folder
        async with connect(data=folder, name="boss") as boss, connect(data=folder, name="echo") as echo:

            @echo.on_message
            async def answer(message):
                return message.payload

            await self.fill(boss)
            await self.commands(boss)
            await self.tools(boss)
        return self.figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="the median of this many is shown")
    parser.add_argument("--only", default="", help="only the rows with this in their name")
    options, rows = parser.parse_args(), defaultdict(list)
    for name, size in SIZES.items():
        print(f"{name}: {', '.join(f'{what} {amount:,}' for what, amount in size._asdict().items())}", flush=True)
        settings = {"MAPNODE_MEMORY_EMBEDDER_KIND": "none"}
        with tempfile.TemporaryDirectory() as scratch, NodeProcess(Path(scratch, "node"), env=settings) as node:
            for label, seconds in asyncio.run(Bench(node, size, options.runs, options.only).run()).items():
                rows[label].append(f"{seconds * 1000:,.1f}")
    print(f"\n| Milliseconds | {' | '.join(SIZES)} |\n|---|---|---|")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
