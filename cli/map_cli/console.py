"""`mapnode console`."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from map_cli import output
from map_cli.common import group, remote

if TYPE_CHECKING:
    from map_cli.remote import Remote

app = group("")


@app.command()
@remote
async def console(
    node: "Remote", browser: Annotated[bool, Option(help="Open it, or only print the link.")] = True
) -> None:
    """Open the live console in a browser, signed in."""
    import asyncio

    from map_schemas.base import Empty
    from map_schemas.console import ISSUE_TICKET

    ticket = await node.call(ISSUE_TICKET, Empty())
    session = node.client._session
    uri = session._locator.targets()[session._last_good].uri
    host = f"[{uri.host}]" if ":" in uri.host else uri.host
    page = f"{'https' if uri.secure else 'http'}://{host}:{uri.port}/"
    link = f"{page}#ticket={ticket.ticket}"
    if node.as_json:
        output.as_json({"url": link, "expiresAt": ticket.expires_at})
    elif browser and await asyncio.to_thread(_open, link):
        output.note(f"Opened {page} in your browser. For a link instead, add --no-browser.")
    else:
        output.note("Open this link within two minutes. It signs one tab in, once.")
        print(link)


def _open(link: str) -> bool:
    import os
    import webbrowser

    # With no screen, `webbrowser` would start a text browser, which cannot run the console.
    has_screen = sys.platform in ("darwin", "win32") or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
    return has_screen and webbrowser.open(link)
