"""A paired peer with its exposure, a rotated key, a received message, a queued one and the audit trail."""

import tempfile
from pathlib import Path

from map_schemas import federation as wire
from map_schemas.base import Empty
from map_schemas.delivery import LIST_DEAD_LETTERS, DeadLetterQuery
from tests.support.federation import audited, pair, peer_info, until_drained, until_unlinked
from tests.support.node import RunningNode
from tests.support.wire import until

PEER = "federation-peer"
SHOWN = {"agents": {"expose": "tagged", "tags": ["federation"]}}


async def fill(node):
    with tempfile.TemporaryDirectory() as scratch:
        other = await RunningNode(Path(scratch, "data"), {"system_id": PEER}).start()
        try:
            await pair(node, other, SHOWN)
            await (await node.join("federation-away", metadata={"tags": ["federation"]})).close()
            await (await other.join("far")).send(f"map://{node.node.system_id}/federation-away", "received")
            await until_drained(other, node.node.system_id)
        finally:
            await other.close()
    await until_unlinked(node, PEER)
    await node.node.call_as_operator(wire.ROTATE_KEY, Empty())
    await (await node.join("federation-sender")).send(f"map://{PEER}/far", "queued")


async def check(node):
    info = await peer_info(node, PEER)
    assert info.exposure.agents.tags == ["federation"]
    assert info.key_id in (await audited(node, "paired"))[0].detail
    assert (await node.node.call_as_operator(wire.SHOW_KEY, Empty())).key_id in (await audited(node, "key"))[0].detail
    message = await (await node.join("federation-away")).receive(20)
    assert (message.sender, message.payload) == (f"map://{PEER}/far", "received")

    # Whether it expires, as it will in an old backup, or fails with its peer, the queued message must be read whole.
    await node.node.call_as_operator(wire.REMOVE_PEER, wire.PeerParams(PEER))

    async def letters():
        query = DeadLetterQuery(f"map://{PEER}/far")
        return (await node.node.call_as_operator(LIST_DEAD_LETTERS, query)).dead_letters

    [letter] = await until(letters)
    assert b'"queued"' in bytes(letter.message)
