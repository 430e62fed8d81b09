"""Real processes under slow readers, full disks and signals."""

import asyncio
import random
import resource
import signal
import sys

import pytest

from map_sdk import Exhausted, connect
from tests.support.process import NodeProcess, mapnode
from tests.support.wire import Wire, http_get, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets another process's limits")


class Counter(Wire):
    """Keeps only the numbers of what it gets."""

    async def _read(self):
        self.numbers = []
        async for text in self.socket:
            if marked := text[:600].partition('"payload":"#')[2]:
                self.numbers.append(int(marked[:5]))


async def counter(node, token, method, **params):
    wire = await Counter.open(f"{node.url}?token={token}", ping_interval=None)
    await wire.notify(method, **params)
    return wire


async def test_readers_that_stall_cost_no_memory_and_catch_up(tmp_path):
    with NodeProcess(tmp_path / "data", env={"MAPNODE_CONNECTIONS_HEARTBEAT_SECONDS": "60"}) as node:
        watch = {"method": "map/subscribe", "filter": {"eventTypes": ["message_sent"]}}
        steady, stalled = [await counter(node, node.admin_token, **watch) for _ in range(2)]
        recipient = await counter(node, node.agent_token, "map/agents/register", agentId="r")
        async with connect(data=node.folder, token=node.admin_token, name="s") as sender:

            async def ready():
                return (await sender.call("x-admin/status"))["subscriptions"] == 2 and len(
                    await sender.agents(online=True)
                ) >= 2

            await until(ready)
            for wire in (stalled, recipient):
                wire.socket.transport.pause_reading()
            before = node.rss_mib()
            for start in range(0, 20_000, 500):
                numbers = range(start, start + 500)
                await asyncio.gather(
                    *(sender.send("r", f"#{n:05}" + "x" * 10_000, delivery="fire-and-forget") for n in numbers)
                )
            await until(lambda: len(steady.numbers) == 20_000, 60)
            assert len(stalled.numbers) < 20_000 and node.rss_mib() - before < 100  # Each is owed 200 MiB.
        for wire in (stalled, recipient):
            wire.socket.transport.resume_reading()
            await until(lambda wire=wire: len(wire.numbers) >= 20_000, 60)
        for wire in (steady, stalled, recipient):
            assert wire.numbers == list(range(20_000))
            await wire.socket.close()


@pytest.mark.sqlite_only
async def test_a_full_disk_gives_errors_and_the_node_recovers(tmp_path):
    with NodeProcess(tmp_path / "data") as node:
        await (await connect(data=node.folder, name="r")).close()
        chance, accepted = random.Random(0), []
        async with connect(data=node.folder, name="s") as sender:
            # Past this size the kernel refuses the node's writes, as it does on a full disk.
            resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (1_500_000, resource.RLIM_INFINITY))
            with pytest.raises(Exhausted, match="nothing was stored"):
                for _ in range(1000):
                    accepted.append((await sender.send("r", chance.randbytes(20_000).hex())).message_id)
            assert (await http_get(node.port, "/healthz"))[0] == 503
            assert "unhealthy" in mapnode("status", "--data", node.folder, check=False).stdout

            resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

            async def healthy():
                return (await http_get(node.port, "/healthz"))[0] == 200

            await until(healthy)
            accepted.append((await sender.send("r", "after")).message_id)
        node.kill()
        node.start()
        async with connect(data=node.folder, name="r") as receiver:
            assert [(await receiver.receive(10)).id for _ in accepted] == accepted


async def test_sigterm_drains_and_exits_cleanly(tmp_path):
    with NodeProcess(tmp_path / "data") as node:
        wire = await Wire.open(f"{node.url}?token={node.admin_token}")
        await wire.call("map/agents/register", agentId="a")
        await asyncio.gather(*(wire.call("map/send", to="a", payload=n) for n in range(200)))
        assert await asyncio.to_thread(node.stop, signal.SIGTERM) == 0
        assert await wire.closed() == 1012
        assert node.log.read_text() == "" and not (node.folder / "running.json").exists()
        node.start()
        async with connect(data=node.folder, token=node.admin_token) as client:
            assert len(await client.replay(event_types=["message_sent"])) == 200


@pytest.mark.sqlite_only
async def test_retention_bounds_the_disk(start_node):
    node = await start_node(retention={"log_bytes": 1_000_000})
    sender, chance = await node.join("s"), random.Random(0)
    for _ in range(20):
        await asyncio.gather(*(sender.send({"system": True}, chance.randbytes(100_000).hex()) for _ in range(10)))
    await until(lambda: sum(path.stat().st_size for path in node.folder.glob("node.db*")) < 4_000_000)  # Of 40 MB sent.
