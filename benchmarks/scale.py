"""Does cost follow the work rather than the size of the system? One node is grown, and timed after each step."""

import asyncio
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from websockets.asyncio.client import connect as open_socket

from benchmarks.compare import LOADGEN
from map_sdk import connect
from tests.support.process import NodeProcess

AGENTS, SUBSCRIPTIONS, EVENTS, MAILBOX, FAMILY = 10_000, 1000, 5_000_000, 100_000, 2000
REPLAYS = ({"correlation_ids": ["needle"]}, {"roles": ["rare"]}, {"subtree": "rare"})


async def millis(work, times):
    taken = []
    for _ in range(times):
        began = time.perf_counter()
        await work()
        taken.append(time.perf_counter() - began)
    return median(taken) * 1000


async def in_batches(work, count, size=500):
    for start in range(0, count, size):
        await asyncio.gather(*map(work, range(start, min(count, start + size))))


async def grow(node):
    options = {"data": node.folder, "timeout": 300, "reconnect_for": 300}
    async with connect(name="probe", **options) as probe, connect(name="builder", **options) as builder:
        probe.on_message(discard)
        await builder.send({"system": True}, correlation_id="needle")
        rare = await builder.spawn("rare", role="rare")
        await rare.send({"system": True})

        async def report(step):
            await asyncio.sleep(3)  # Background work that the step caused.
            send = await millis(lambda: probe.send("probe", 1, delivery="fire-and-forget"), 300)
            page = await millis(lambda: probe.call("map/agents/list", {"limit": 100}), 20)
            replays = "".join([f"{await millis(partial(probe.replay, **wanted), 9):>16.1f}" for wanted in REPLAYS])
            print(f"{step:<34}{send:>8.2f}{page:>11.1f}{replays}{node.rss_mib():>8.0f}", flush=True)

        filters = "".join(f"{name:>16}" for (name,) in REPLAYS)
        print(f"{'ms, after adding':<34}{'send':>8}{'list page':>11}{filters}{'MiB':>8}")
        await in_batches(lambda n: builder.spawn(f"a-{n}"), 100)
        await report("100 agents")

        sent = 0
        while 2 * sent < EVENTS:  # A send is two events.
            load = ["node", "loadgen.mjs", "--url", node.url, "--token", node.agent_token, "--scenario", "direct"]
            output = await asyncio.to_thread(subprocess.check_output, load, cwd=LOADGEN, text=True)
            sent += int(output.split("verifiedSends")[1].split()[0])
        await asyncio.sleep(20)  # The index catches up in a lull.
        await report(f"{2 * sent:,} events")

        await (await connect(name="away", **options)).close()
        await in_batches(lambda n: builder.send("away", n), MAILBOX)
        await report(f"a mailbox of {MAILBOX:,}")

        await in_batches(lambda n: builder.spawn(f"wide-{n}"), FAMILY)
        for n in range(FAMILY):
            await builder.spawn(f"deep-{n}", parent=f"deep-{n - 1}" if n else "builder")
        await report(f"{FAMILY:,} children, {FAMILY:,} levels")

        fields = ("from_agents", "scopes", "correlation_ids", "roles")
        await in_batches(lambda n: builder.subscribe(**{fields[n % 4]: [f"other-{n}"]}), SUBSCRIPTIONS)
        await report(f"{SUBSCRIPTIONS:,} subscriptions")

        sockets, before = [], node.rss_mib()

        async def park(number):
            sockets.append(socket := await open_socket(f"{node.url}?token={token}", proxy=None, ping_interval=None))
            await socket.send(
                f'{{"jsonrpc":"2.0","id":1,"method":"map/agents/register","params":{{"agentId":"idle-{number}"}}}}'
            )
            await socket.recv()

        token = node.agent_token
        await in_batches(park, AGENTS, 100)
        each = (node.rss_mib() - before) * 1024 / AGENTS
        await report(f"{AGENTS:,} connected, {each:.1f} KiB each")
        node.kill()
        print(f"ready again after a kill: {await millis(lambda: asyncio.to_thread(node.start), 1):.0f} ms")


async def discard(message):
    pass


def start_up():
    def run(*arguments):
        return asyncio.to_thread(subprocess.run, [sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)

    for label, arguments in {
        "mapnode --help": ("-m", "map_cli", "--help"),
        "import map_sdk": ("-c", "import map_sdk"),
    }.items():
        print(f"{label}: {asyncio.run(millis(lambda arguments=arguments: run(*arguments), 9)):.0f} ms")


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    start_up()
    with tempfile.TemporaryDirectory() as scratch:
        node, began = NodeProcess(Path(scratch, "data")), time.perf_counter()
        with node:
            print(f"a new node is ready: {(time.perf_counter() - began) * 1000:.0f} ms")
            asyncio.run(grow(node))


if __name__ == "__main__":
    main()
