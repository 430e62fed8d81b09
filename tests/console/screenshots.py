"""`python -m tests.console.screenshots FOLDER`: every page, light and dark, empty and under a team's traffic."""

import asyncio
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from playwright.async_api import async_playwright

from map_sdk import DeliveryFailed
from tests.console.support import launch, sign_in_link, visit
from tests.support.federation import pair, until_linked
from tests.support.node import RunningNode

TEAMS = {
    "coordinator": {"planner": "planner", "coder-1": "coder", "coder-2": "coder", "tester": "tester"},
    "research-lead": {"crawler": "researcher", "analyst": "researcher"},
}
TALK = [
    ("coordinator", "planner", "Split the checkout rewrite into tasks"),
    ("coordinator", "coder-1", {"task": "payment retries", "branch": "checkout-v2"}),
    ("coder-1", "tester", "Please run the suite on 4f2a91c"),
    ("coder-2", "claude-code", "Can you review patch 42?"),
    ("research-lead", "analyst", "Compare the three payment providers"),
    ("planner", "research-lead", "What is our p99 at checkout?"),
    ("analyst", "map://partner/auditor", "Is storing the last four digits allowed?"),
]
ANSWERS = {
    "planner": "Six tasks; two can start now",
    "coder-1": "On it",
    "tester": "212 passed, 0 failed",
    "claude-code": "Looks good, one nit on naming",
    "analyst": "The second is cheapest at our volume",
    "research-lead": {"p99_ms": 340},
    "auditor": "Yes, without the expiry date",
}
ROUTES = ["", "?by=scope", "agents", "agent?id=coder-1", "agent?id=crawler", "events", "events?correlation=job-1"]
ROUTES += ["councils", "council?id=checkout", "peers", "dead-letters"]


async def populate(node, partner):
    await pair(node, partner, {"agents": {"expose": "tagged", "tags": ["shared"]}, "events": {"expose": ["agent_*"]}})

    agents = {"claude-code": await node.join("claude-code", role="reviewer", scopes=["build"])}
    for (name, children), scope in zip(TEAMS.items(), ("build", "research"), strict=True):
        agents[name] = await node.join(name, role="lead", scopes=[scope, "leads"], metadata={"tags": ["shared"]})
        for child, role in children.items():
            about = {"description": f"A {role} on the {scope} team", "metadata": {"model": "large", "budget": 20}}
            agents[child] = await node.join(child, role=role, parent=name, scopes=[scope], **about)
    for agent in [*agents.values(), await partner.join("auditor")]:
        agent.on_message(lambda message, name=agent.id: ANSWERS.get(name))
        await agent.update(state="busy" if agent.id.startswith(("coder", "analyst")) else "idle")
    for fact in ("Retries use exponential backoff, capped at 30 s", "The staging database is PostgreSQL 16"):
        await agents["coder-1"].memory.store(fact, kind="decision", tier="long")

    await agents.pop("crawler").close()
    await node.until_offline("crawler")
    await agents["analyst"].send("crawler", "Is the pricing page reachable?", ttl=0.05)
    await agents["research-lead"].send("crawler", {"fetch": "https://example.com/pricing", "depth": 2})
    (flaky := await node.join("importer")).on_message(lambda message: message.reject("the file has no header row"))
    with suppress(DeliveryFailed):
        await agents["planner"].request(flaky.id, {"import": "orders.csv"})
    await flaky.update(state="failed")
    for sender, recipient, payload in TALK[:3]:
        await agents[sender].request(recipient, payload, correlation_id="job-1")
    await convene(agents)
    await until_linked(node, "partner")
    return agents


async def convene(agents):
    seats = {"architect": "planner", "developer": "coder-1", "reviewer": "claude-code"}
    create = agents["coordinator"].councils.create
    brief = "Replace the checkout flow, so that a failed payment can be retried without losing the basket."
    await create("Checkout rewrite", brief, council_id="checkout", core_roles=[*seats], optional_roles=["writer"])
    await create("Provider review", "Choose a payment provider.", core_roles=["analyst", "lawyer", "buyer"])
    for role, name in seats.items():
        await agents[name].councils.claim("checkout", role, confidence=round(random.uniform(0.7, 0.95), 2))
    architect = agents["planner"].councils
    design = await architect.submit("checkout", "design.md", "# Checkout\n\nRetries are idempotent.")
    await agents["coder-1"].councils.submit("checkout", "api.json", {"POST /pay": {}}, type="specification")
    first = await architect.propose("checkout", "Accept the design", artifact=design.ucxl_address)
    for name in seats.values():
        await agents[name].councils.vote("checkout", first.proposal_id, "yes")
    second = await architect.propose("checkout", "Ship on Friday", "Behind a flag, to a tenth of the users.")
    await architect.vote("checkout", second.proposal_id, "yes")
    await agents["claude-code"].councils.vote("checkout", second.proposal_id, "no", "The load test has not run")


async def chatter(agents):
    while True:
        for sender, recipient, payload in TALK:
            await agents[sender].request(recipient, payload)
            await asyncio.sleep(0.2)


async def shoot(page, folder, prefix, routes):
    for route in routes:
        await visit(page, route)
        await asyncio.sleep(1.5 if route else 3)
        name = "".join(c if c.isalnum() else "-" for c in route).strip("-") or "overview"
        for theme in ("light", "dark"):
            await page.emulate_media(color_scheme=theme)
            await page.screenshot(path=folder / f"{prefix}{name}-{theme}.png")


async def main(folder, scratch):
    random.seed(1)
    settings = {"memory": {"embedder": {"kind": "none"}}}
    nodes = [await RunningNode(scratch / n, {"system_id": n, **settings}).start() for n in ("acme", "partner")]
    try:
        async with async_playwright() as playwright:
            page = await (await launch(playwright)).new_page(viewport={"width": 1440, "height": 860})
            page.on("pageerror", lambda error: print(error.stack))
            await page.goto(f"http://127.0.0.1:{nodes[0].port}/")
            await page.screenshot(path=folder / "empty-sign-in-light.png")
            await page.goto(await sign_in_link(nodes[0]))
            await page.wait_for_selector("nav")
            await shoot(page, folder, "empty-", ["", "agents", "councils", "peers", "dead-letters"])
            talking = asyncio.create_task(chatter(await populate(*nodes)))
            await shoot(page, folder, "", ROUTES)
            await page.set_viewport_size({"width": 420, "height": 860})
            await shoot(page, folder, "phone-", ["", "events", "agent?id=coder-1"])
            talking.cancel()
    finally:
        for node in nodes:
            await node.close()


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(target, Path(temporary)))
