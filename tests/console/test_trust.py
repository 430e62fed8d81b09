"""Signing in, roles, what agents write, and other origins."""

import asyncio
from http import HTTPStatus
from urllib.parse import quote

from playwright.async_api import expect
from websockets.asyncio.server import serve

from tests.console.support import button, sign_in_link, visit

MARKUP = "<img src=x onerror=alert(1)><b>&amp;#?\"'"
LIST_AGENTS = """([url, token]) => new Promise((resolve) => {
    const socket = new WebSocket(url);
    const call = (id, method, params) => socket.send(JSON.stringify({ jsonrpc: "2.0", id, method, params }));
    socket.onerror = () => resolve("refused");
    socket.onopen = () => {
        call(1, "map/connect", { protocolVersion: 1, participantType: "client", auth: { token } });
        call(2, "map/agents/list", {});
    };
    socket.onmessage = ({ data }) => {
        const { id, result } = JSON.parse(data);
        if (id === 2) resolve(result.agents.map((agent) => agent.id));
    };
})"""


async def test_a_link_signs_in_once_and_no_token_is_in_any_address(new_page, node):
    page, addresses = await new_page(), []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("websocket", lambda socket: addresses.append(socket.url))
    await page.goto(link := await sign_in_link(node))
    await expect(page.locator(".who")).to_have_text("Signed in as admin")
    await page.reload()
    await expect(page.locator(".link-state")).to_have_text("live")
    assert not [address for address in [page.url, *addresses] if "map_" in address.partition("#")[0]]
    assert "ticket" not in page.url

    second = await new_page()
    await second.goto(link)
    await expect(second.get_by_role("alert")).to_contain_text("has been used")
    await (await node.admin()).call(
        "x-admin/tokens/revoke", {"token": node.node.tokens.verify(node.admin_token).info.id}
    )
    await expect(page.locator("h1")).to_have_text("Sign in to mapnode")


async def test_an_observer_pastes_a_token_and_is_offered_no_controls(new_page, node):
    await node.join("ada")
    page = await new_page()
    await page.goto(f"http://127.0.0.1:{node.port}/#/agent?id=ada")
    for token in ("map_wrong", await node.token("watcher", "observer")):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")
        if token == "map_wrong":
            await expect(page.locator(".problem")).to_contain_text("unknown")
    await expect(page.locator(".facts")).to_contain_text("ada")
    await expect(page.locator("main button, .mailbox, .memory")).to_have_count(0)
    await visit(page, "dead-letters")
    await expect(page.locator("main")).to_contain_text("needs an admin token")
    await button(page, "Sign out").click()
    await page.reload()
    await expect(page.locator("h1")).to_have_text("Sign in to mapnode")


async def test_what_agents_write_stays_text_on_every_page(page, node):
    agent = await node.join(MARKUP, role=MARKUP, description=MARKUP, scopes=[MARKUP], metadata={MARKUP: MARKUP})
    other = await node.join("other")
    await other.send(MARKUP, MARKUP + "\u202e\x1b", correlation_id=MARKUP)
    (await agent.receive(20)).reject(MARKUP)
    await other.send(MARKUP, {"onclick": MARKUP, "constructor": None})
    await agent.memory.store(MARKUP)
    council = (await agent.councils.create(MARKUP, MARKUP, core_roles=[MARKUP])).council_id
    await agent.councils.claim(council, MARKUP)
    await agent.councils.submit(council, MARKUP, MARKUP)
    await agent.councils.propose(council, MARKUP, MARKUP)

    places = {"": ".card", "?by=scope": ".box", "agents": "tbody", f"events?correlation={quote(MARKUP)}": ".events"}
    places |= {"councils": ".tile", f"council?id={council}": ".vote", "dead-letters": "tbody"}
    for route, place in places.items():
        await visit(page, route)
        await expect(page.locator(place, has_text=MARKUP).first).to_be_visible()
        await expect(page.locator("main img, main b")).to_have_count(0)
    await expect(page.locator("tbody")).to_contain_text("\\u202e\\u001b")
    await page.get_by_role("link", name=MARKUP).click()
    await expect(page.locator(".memory")).to_contain_text(MARKUP)
    await expect(page.locator("main img, main b")).to_have_count(0)


async def test_the_policy_forbids_markup_from_strings(browser, node):
    page = await browser.new_page()
    await page.goto(f"http://127.0.0.1:{node.port}/")
    attempt = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.message } }"
    assert "TrustedHTML" in await page.evaluate(attempt)
    await page.close()


async def test_over_tls_the_console_and_a_page_of_an_allowed_origin_connect_and_no_other(new_page, start_node):
    def blank_site():
        return serve(None, "127.0.0.1", 0, process_request=lambda socket, _: socket.respond(HTTPStatus.OK, "hello"))

    async with blank_site() as allowed, blank_site() as other:
        origins = [f"http://127.0.0.1:{site.sockets[0].getsockname()[1]}" for site in (allowed, other)]
        node = await start_node(tls=True, allow_origins=origins[:1])
        assert node.url.startswith("wss://")
        await node.join("ada")
        page, outcomes = await new_page(ignore_https_errors=True), []
        for origin in origins:
            await page.goto(origin)
            outcomes.append(await asyncio.wait_for(page.evaluate(LIST_AGENTS, [node.url, node.agent_token]), 30))
        assert outcomes == [["ada"], "refused"]
        await page.goto(await sign_in_link(node))
        await expect(page.locator(".card")).to_contain_text("ada")


async def test_signing_out_revokes_the_tabs_token(page, node):
    token = await page.evaluate("sessionStorage.getItem('mapnode.token')")
    await button(page, "Sign out").click()
    await page.get_by_label("Token").fill(token)
    await page.keyboard.press("Enter")
    await expect(page.locator(".problem")).to_contain_text("unknown or has been revoked")


async def test_only_the_part_of_a_value_that_is_shown_is_indented(page):
    deep_and_wide = """async () => {
        let value = Array(3_000_000).fill(0);
        for (let depth = 0; depth < 120; depth++) value = [value];
        return (await import("/console/widgets.js")).jsonText(value).length;
    }"""
    assert await page.evaluate(deep_and_wide) == 20_000  # The whole is longer than a string can be.
    compare = """async (text) => {
        const { indented, parseJson } = await import("/console/format.js");
        const value = parseJson(text);
        return [indented(value, 1000), JSON.stringify(value, null, 2), indented([value, value], 10)];
    }"""
    ours, native, cut = await page.evaluate(compare, '{"a": [1, [], {}, null, "\\n"], "b": {"c": 9223372036854775809}}')
    assert ours == native and cut == "[\n  {\n   …"
