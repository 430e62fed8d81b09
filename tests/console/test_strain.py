import asyncio

from playwright.async_api import expect

from tests.console.support import button, visit


async def test_the_page_comes_back_after_a_restart_and_misses_no_event(page, node):
    ada, _ = await node.join("ada"), await node.join("bob")
    await visit(page, "events?type=message_sent")
    await ada.send("bob", "before")
    details = page.locator(".event .detail")
    await expect(details).to_have_text(["before"])

    await node.stop()
    await expect(page.locator(".link-state")).to_have_text("reconnecting")
    await expect(page.locator(".banner")).to_contain_text("cannot be reached")
    port = node.port
    await node.restart(port=0)  # Where the page cannot find it.
    await ada.send("bob", "while the page was away")
    await node.join("cy")
    await node.restart(port=port)

    await expect(page.locator(".link-state")).to_have_text("live")
    await ada.send("bob", "after")
    await expect(details).to_have_text(["after", "while the page was away", "before"])
    await expect(page.locator("nav [data-page=agents] .tally")).to_have_text("3")
    await expect(page.locator(".banner")).to_be_hidden()


async def test_a_thousand_agents_and_a_flood_leave_the_page_small_and_current(page, node):
    root = await node.join("root")
    await asyncio.gather(*(root.spawn(f"worker-{n}") for n in range(999)))
    await expect(page.locator(".card")).to_have_count(1000)
    await page.get_by_label("Find agents").fill("worker-998")
    await expect(page.locator(".card:not(.dim)")).to_have_count(1)

    await visit(page, "events")
    await expect(page.locator(".event").first).to_be_visible()
    sender = await node.client()
    for _ in range(30):
        await asyncio.gather(*(sender.send(f"worker-{n}", n, delivery="fire-and-forget") for n in range(999)))
    await sender.send("root", "the last word")
    await expect(page.locator(".event .detail").first).to_have_text("the last word")
    assert await page.locator(".event").count() <= 300

    await button(page, "Load earlier events").click()
    await expect(page.locator(".event .detail").nth(100)).to_be_attached()
    latest = await page.locator(".event .detail").all_text_contents()
    assert latest[1:101] == [str(998 - n) for n in range(100)]
