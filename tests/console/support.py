import asyncio
import shutil

from tests.support.process import mapnode

PATIENCE_MS = 30_000
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
]


async def launch(playwright):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "the console's tests need Chromium on PATH"
    return await playwright.chromium.launch(executable_path=chromium, args=FLAGS)


async def sign_in_link(node, *flags):
    return (await asyncio.to_thread(mapnode, "console", "--no-browser", "--data", node.folder, *flags)).stdout.strip()


async def visit(page, route):
    await page.evaluate("route => { location.hash = route }", f"#/{route}")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)
