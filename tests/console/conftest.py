"""`make test-console`: the console in headless Chromium, against a real node."""

import pytest
from playwright.async_api import async_playwright, expect

from tests.console.support import PATIENCE_MS, launch, sign_in_link

pytest_plugins = ["tests.conftest"]


@pytest.fixture(scope="session")
async def browser():
    expect.set_options(timeout=PATIENCE_MS)
    async with async_playwright() as playwright:
        yield await launch(playwright)


@pytest.fixture
async def new_page(browser, start_node):
    """The test fails if a page throws, breaks the content security policy or asks another host for anything."""
    contexts, faults = [], []

    async def new(**options):
        contexts.append(context := await browser.new_context(**{"viewport": {"width": 1360, "height": 800}, **options}))
        context.set_default_timeout(PATIENCE_MS)
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on(
            "console",
            lambda m: (
                m.type == "error" and "WebSocket" not in m.text and "net::" not in m.text and faults.append(m.text)
            ),
        )
        page.on("request", lambda r: "://127.0.0.1:" in r.url or faults.append(r.url))
        return page

    yield new
    for context in contexts:
        await context.close()
    assert not faults


@pytest.fixture
async def node(start_node):
    return await start_node(system_id="alpha", memory={"embedder": {"kind": "none"}})


@pytest.fixture
async def page(new_page, node):
    """Signed in as an admin."""
    page = await new_page()
    await page.goto(await sign_in_link(node))
    await expect(page.locator(".link-state")).to_have_text("live")
    return page
