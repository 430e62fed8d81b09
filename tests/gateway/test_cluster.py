"""A system of two nodes on one database, of which one holds the link."""

import os

import pytest

from map_schemas import federation as wire
from map_schemas.base import Empty
from tests.support.database import VARIABLE
from tests.support.federation import pair, until_peer

pytestmark = pytest.mark.skipif(VARIABLE not in os.environ, reason="it needs PostgreSQL: make test-postgres")


@pytest.mark.parametrize("shared_key", [True, False])
async def test_either_node_sends_and_asks_and_one_with_the_key_takes_the_link_over(start_node, tmp_path, shared_key):
    shared = {"system_id": "beta", "federation": {"key_file": str(tmp_path / "key")} if shared_key else {}}
    alpha, first = await start_node(system_id="alpha"), await start_node(**shared)
    second = await start_node(database=first.settings["database"], **shared)
    await pair(alpha, first)
    await until_peer(second, "alpha", lambda info: info.connected)
    ada, bob = await alpha.join("ada"), await second.join("bob")
    ada.on_message(lambda message: "yes")

    assert (await bob.request("map://alpha/ada")).payload == "yes"
    assert [agent.id for agent in await bob.federation.agents("alpha")] == ["map://alpha/ada", "map://alpha/gateway"]
    key = await first.node.call_as_operator(wire.ROTATE_KEY, Empty())
    await until_peer(alpha, "beta", lambda info: info.key_id == key.key_id)
    await (first.stop() if shared_key else first.restart())
    assert (await bob.request("map://alpha/ada")).payload == "yes"
