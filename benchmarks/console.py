"""How the console holds up: `python -m benchmarks.console`, after `make test-console` has installed its tools.

Chromium runs without a GPU, and shares the machine with the node and the sender.
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path

from playwright.async_api import async_playwright, expect

from map_sdk import Client, connect
from tests.console.support import launch, sign_in_link, visit
from tests.support.process import NodeProcess

SECONDS = 8
TEAM = 20
# How late a timer fires is how long a key press would wait.
LATENESS = """async (seconds) => {
    const late = [];
    for (const end = performance.now() + seconds * 1000; performance.now() < end; ) {
        const due = performance.now() + 20;
        await new Promise((resolve) => setTimeout(resolve, 20));
        late.push(performance.now() - due);
    }
    late.sort((a, b) => a - b);
    return [0.5, 0.95, 1].map((share) => Math.round(late[Math.floor(share * (late.length - 1))]));
}"""


async def talk(agents: list[Client], rate: int) -> float:
    """Gives the rate that was reached."""
    began, sent = time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < SECONDS:
        pairs = [random.sample(agents, 2) for _ in range(min(500, int(elapsed * rate) - sent))]
        await asyncio.gather(*(one.send(other.id, {"n": sent}, delivery="fire-and-forget") for one, other in pairs))
        sent += len(pairs)
        await asyncio.sleep(0.02)
    return sent / elapsed


async def main(node: NodeProcess, count: int, rate: int, picture: Path | None) -> None:
    async with connect(data=node.folder, name="root") as root, async_playwright() as playwright:
        leads = await asyncio.gather(*(root.spawn(f"lead-{n}", role="lead") for n in range(count // TEAM)))
        workers = [leads[n % len(leads)].spawn(f"worker-{n}", role="worker") for n in range(count - len(leads) - 1)]
        agents: list[Client] = [*leads, *await asyncio.gather(*workers)]
        page = await (await launch(playwright)).new_page(viewport={"width": 1440, "height": 860})
        link, began = await sign_in_link(node), time.monotonic()
        await page.goto(link)
        await expect(page.locator(".card")).to_have_count(count, timeout=60_000)
        print(f"{count:,} agents are drawn {time.monotonic() - began:.1f} s after the link is opened")
        for route in ("events", ""):
            await visit(page, route)
            await asyncio.sleep(1)
            reached, late = await asyncio.gather(talk(agents, rate), page.evaluate(LATENESS, SECONDS))
            print(f"{route or 'overview'}, {reached:,.0f} messages a second: input waits (median, p95, most) {late} ms")
        if picture:
            await page.screenshot(path=picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--rate", type=int, default=3000, help="messages a second")
    parser.add_argument("--picture", type=Path, help="save a screenshot of the graph")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, NodeProcess(Path(scratch, "data")) as process:
        asyncio.run(main(process, options.agents, options.rate, options.picture))
