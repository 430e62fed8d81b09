"""`make chaos`: real senders and receivers, while the node is killed, links are cut and receivers die.

It checks that no acknowledged message is lost or out of order, that no handler sees one twice unless its own process
died, and that the database is whole.
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
from collections import defaultdict, deque
from contextlib import AsyncExitStack, nullcontext, suppress
from itertools import count
from pathlib import Path

from map_sdk import AlreadyExists, ConnectFailed, ConnectionLost, Exhausted, connect
from map_server.storage.sqlite import DATABASE_FILE, integrity_problems
from tests.support.database import Postgres, new_schema
from tests.support.process import NodeProcess, clean_environment
from tests.support.proxy import Proxy
from tests.support.wire import until

SENDERS, RECEIVERS = ("ann", "ben"), ("ray", "sue")
IN_FLIGHT = 16
ROOT = Path(__file__).parents[2]


async def join(name):
    """A process may start while the node is down, or before the node has noticed its predecessor's death."""
    async with asyncio.timeout(60):
        while True:
            try:
                return await connect(name=name, timeout=120, reconnect_for=120)
            except (ConnectFailed, ConnectionLost, AlreadyExists, Exhausted):
                await asyncio.sleep(0.1)


async def send(name, folder):
    """Notes each message once the node has acknowledged it."""
    chance, in_flight = random.Random(name), deque()
    async with await join(name) as agent:
        with (folder / name).open("w", buffering=1) as acknowledged:

            async def note_oldest():
                number, recipients, sending = in_flight.popleft()
                with suppress(Exhausted):  # Refused, while the database is away.
                    await sending
                    print(number, *recipients, file=acknowledged)

            for number in count():
                if (folder / "stop").exists():
                    break
                recipients = chance.sample(RECEIVERS, chance.choice((1, 1, 2)))
                priority = chance.choice(("low", "normal", "normal", "urgent"))
                sending = asyncio.create_task(agent.send({"agents": recipients}, number, priority=priority))
                in_flight.append((number, recipients, sending))
                if len(in_flight) == IN_FLIGHT:
                    await note_oldest()
                await asyncio.sleep(0.0005)
            while in_flight:
                await note_oldest()


async def receive(name, folder):
    async with await join(name) as agent:
        with (folder / name).open("a", buffering=1) as seen:

            @agent.on_message
            async def note(message):
                print(os.getpid(), message.sender, message.payload, file=seen)

            await agent.run_forever()


def rows(path):
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def faults(folder):
    acknowledged, found = defaultdict(list), []
    for sender in SENDERS:
        for number, *recipients in rows(folder / sender):
            for recipient in recipients:
                acknowledged[sender, recipient].append(int(number))
    for recipient in RECEIVERS:
        seen = rows(folder / recipient)
        if repeats := len(seen) - len(set(map(tuple, seen))):
            found.append(f"one process of {recipient} saw {repeats} messages twice")
        for sender in SENDERS:
            first_sights = list(dict.fromkeys(int(number) for _, source, number in seen if source == sender))
            if lost := set(acknowledged[sender, recipient]) - set(first_sights):
                found.append(f"{len(lost)} messages from {sender} to {recipient} were lost")
            if first_sights != sorted(first_sights):
                found.append(f"messages from {sender} to {recipient} came out of order")
    return found, sum(map(len, acknowledged.values()))


async def run(folder, kills, seed, postgres=None):
    """On one SQLite node, or on three that share `postgres`. Gives what went wrong, and the deliveries acknowledged."""
    chance, processes = random.Random(seed), {}
    flags = ["--database", new_schema(postgres.url)] if postgres else []
    async with AsyncExitStack() as stack:
        nodes = [stack.enter_context(NodeProcess(folder / f"node-{n}", *flags)) for n in range(3 if postgres else 1)]
        proxy = await stack.enter_async_context(Proxy(*(node.port for node in nodes)))
        first = nodes[0]

        async def start(name):
            environment = clean_environment(MAP_URL=proxy.url, MAP_TOKEN=first.agent_token)
            command = [sys.executable, "-m", "tests.chaos.delivery", "--play", name, "--folder", str(folder)]
            processes[name] = await asyncio.create_subprocess_exec(*command, env=environment, cwd=ROOT)

        async def end(name):
            if processes[name].returncode is None:
                processes[name].kill()
            await processes[name].wait()

        def progress():
            return sum((folder / name).stat().st_size for name in SENDERS if (folder / name).exists())

        for name in RECEIVERS:
            await (await connect(data=first.folder, name=name)).close()
        for name in SENDERS + RECEIVERS:
            await start(name)
            stack.push_async_callback(end, name)
        for turn in range(kills):
            # Each kill comes while messages flow, not while everyone still waits to reconnect.
            await until(lambda before=progress(): progress() > before, 60)  # noqa: B008
            await asyncio.sleep(chance.uniform(0, 0.3))
            if chance.random() < 0.4:
                proxy.cut()
                await asyncio.sleep(chance.uniform(0, 0.2))
            if chance.random() < 0.2:
                await end(name := chance.choice(RECEIVERS))
                await start(name)
            if postgres and turn % 10 == 1:
                await asyncio.to_thread(postgres.stop)
                await asyncio.to_thread(postgres.start)
            (victim := chance.choice(nodes)).kill()
            await asyncio.to_thread(victim.start)
        (folder / "stop").touch()
        statuses = [await asyncio.wait_for(processes[name].wait(), 60) for name in SENDERS]
        async with connect(data=first.folder, token=first.admin_token) as admin:

            async def drained():
                return (await admin.call("x-admin/status"))["waitingMessages"] == 0

            await until(drained, 120)
    found, total = faults(folder)
    found += [f"a sender exited with {status}" for status in statuses if status]
    found += [
        line for node in nodes for line in node.log.read_text().splitlines() if not (postgres and "database" in line)
    ]
    return found + ([] if postgres else integrity_problems(first.folder / DATABASE_FILE)), total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--postgres", action="store_true", help="three nodes, and a database that crashes too")
    parser.add_argument("--play", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.play:
        return asyncio.run((send if options.play in SENDERS else receive)(options.play, options.folder))
    with tempfile.TemporaryDirectory() as scratch, Postgres() if options.postgres else nullcontext() as postgres:
        found, total = asyncio.run(run(Path(scratch), options.kills, options.seed, postgres))
    print(
        *found,
        f"seed {options.seed}: {options.kills} kills, {total} acknowledged deliveries, {len(found)} faults",
        sep="\n",
    )
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
