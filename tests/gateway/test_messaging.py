import asyncio

import pytest

from map_schemas.errors import DeliveryFailed, InvalidParams, NotResponding, PermissionDenied, SystemNotFound
from tests.support.federation import expose, pair, until_drained
from tests.support.wire import refused, until

ODD = '{"ключ": "значення", "😀":[1.0, 1e-7,-0.0, 9007199254740993], "\\u0041": "\\/"}'


async def test_requests_cross_in_both_directions_over_one_link(systems):
    alpha, beta = systems
    ada, bob = await alpha.join("ada"), await beta.join("bob")
    for agent in (ada, bob):
        agent.on_message(lambda message: {"asked by": message.sender})

    there = await ada.request({"system": "beta", "agent": "bob"}, "?")
    back = await bob.request("map://alpha/ada", "?")

    assert (there.sender, there.payload) == ("map://beta/bob", {"asked by": "map://alpha/ada"})
    assert (back.sender, back.payload) == ("map://alpha/ada", {"asked by": "map://beta/bob"})


async def test_a_payload_arrives_byte_for_byte(systems):
    alpha, beta = systems
    ada, bob = await alpha.wire_agent("ada"), await beta.join("bob")

    await ada.send(f'{{"jsonrpc":"2.0","method":"map/send","params":{{"to":"map://beta/bob","payload":{ODD}}}}}')

    assert (await bob.receive(20)).raw_payload == ODD.encode()


async def test_the_federation_methods_send_for_a_client_and_mint_the_id(systems):
    alpha, beta = systems
    ada, bob = await alpha.wire_agent("ada"), await beta.join("bob")
    message = {"id": "same", "from": "ada", "to": {"agent": "bob"}, "payload": "hello"}

    results = [
        await ada.call("map/federation/send", peerId="beta", message=message),
        await ada.call("map/federation/route", systemId="beta", message=message),
    ]

    assert [(await bob.receive(20)).id for _ in results] == [result["messageId"] for result in results]
    assert (await ada.call("map/federation/connect", systemId="beta", endpoint="ws://127.0.0.1:1"))["connected"]
    assert (await refused(ada.call("map/federation/connect", systemId="x", endpoint=beta.url))).code == 5001
    assert (await refused(ada.call("map/federation/route", systemId="x", message=message))).code == 5001
    assert (await refused(ada.call("map/federation/send", peerId="beta", message=message | {"from": "x"}))).code == 1003


async def test_a_repeated_key_sends_once(systems):
    alpha, beta = systems
    ada, bob = await alpha.join("ada"), await beta.join("bob")

    results = await asyncio.gather(*(ada.send("map://beta/bob", 1, idempotency_key="k") for _ in range(3)))
    results.append(await ada.send("map://beta/bob", 1, idempotency_key="k"))
    await ada.send("map://beta/bob", 2)

    assert results == [results[0]] * 4
    assert results[0].queued == ["map://beta/bob"]
    assert [(await bob.receive(20)).payload for _ in range(2)] == [1, 2]


async def test_order_holds_across_many_batches_and_delivery_modes(systems):
    alpha, beta = systems
    ada, bob = await alpha.join("ada"), await beta.join("bob")
    modes = ["guaranteed", "fire-and-forget"]

    await asyncio.gather(*(ada.send("map://beta/bob", n, delivery=modes[n % 2]) for n in range(1000)))

    assert [(await bob.receive(20)).payload for _ in range(1000)] == list(range(1000))
    await until_drained(alpha, "beta")


async def test_a_request_fails_at_once_when_the_peer_refuses_or_its_handler_gives_up(systems):
    alpha, beta = systems
    ada, bob = await alpha.join("ada"), await beta.join("bob")

    with pytest.raises(DeliveryFailed, match="no agent 'nobody'"):
        await ada.request("map://beta/nobody")
    with pytest.raises(DeliveryFailed, match="nobody in 'beta' matches"):
        await ada.request({"system": "beta", "role": "none"})
    asking = asyncio.ensure_future(ada.request("map://beta/bob"))
    (await bob.receive(20)).reject("too hard")
    with pytest.raises(DeliveryFailed, match="handler_failed: too hard"):
        await asking


async def test_an_acknowledged_send_waits_for_the_remote_recipient(systems):
    alpha, beta = systems
    ada, bob = await alpha.join("ada"), await beta.join("bob")

    sending = asyncio.ensure_future(ada.send("map://beta/bob", 1, delivery="acknowledged"))
    message = await bob.receive(20)
    await until_drained(alpha, "beta")
    assert not sending.done()
    message.ack()

    assert (await sending).delivered == ["map://beta/bob"]
    with pytest.raises(NotResponding):
        await ada.send("map://beta/bob", 2, delivery="acknowledged", ttl=0.2)
    await bob.close()
    await beta.until_offline("bob")
    with pytest.raises(DeliveryFailed):
        await ada.send("map://beta/bob", 3, delivery="acknowledged")


async def test_a_job_goes_to_one_exposed_worker(systems):
    alpha, beta = systems
    await expose(beta, {"agents": {"expose": "tagged", "tags": ["public"]}}, "alpha")
    ada, hidden = await alpha.join("ada"), await beta.wire_agent("hidden", role="worker")
    await ada.send({"system": "beta", "role": "worker"}, "job", pick="one")
    await until_drained(alpha, "beta")

    worker = await beta.join("worker", role="worker", metadata={"tags": ["public"]})

    assert (await worker.receive(20)).payload == "job"
    assert hidden.payloads == []


@pytest.mark.parametrize("setting", [{"gateway_agent": "desk"}, {"gateway_role": "reception"}])
async def test_what_is_addressed_to_the_gateway_goes_to_the_configured_agent(start_node, setting):
    alpha, beta = await start_node(system_id="alpha"), await start_node(system_id="beta", federation=setting)
    await pair(alpha, beta, joiner_shows={"agents": {"expose": "gateway"}})
    ada, desk = await alpha.join("ada"), await beta.join("desk", role="reception")
    desk.on_message(lambda message: "welcome")

    answer = await ada.request("map://beta/gateway")

    assert answer.payload == "welcome"
    assert "desk" not in answer.sender
    assert [agent.id for agent in await ada.federation.agents("beta")] == ["map://beta/gateway"]


async def test_the_gateway_is_registered_but_collects_no_local_messages(systems):
    alpha, _ = systems
    ada, _ = await alpha.join("ada"), await alpha.join("eve")

    assert (await ada.get_agent("gateway")).role == "gateway"
    sent = await ada.send({"broadcast": True})
    assert (sent.delivered, sent.queued) == (["eve"], None)
    with pytest.raises(PermissionDenied, match="no mailbox"):
        await ada.send("gateway")


async def test_what_cannot_cross_is_refused_by_name(systems):
    alpha, beta = systems
    ada = await alpha.join("ada")
    caged = await alpha.join("caged", permissions={"canMessage": {"agents": "hierarchy"}})
    await beta.join("shy", permissions={"acceptsFrom": {"systems": "none"}})

    with pytest.raises(SystemNotFound, match="nowhere"):
        await ada.send("map://nowhere/bob")
    with pytest.raises(InvalidParams, match="parent"):
        await ada.send({"gateway": "beta", "target": {"parent": True}})
    with pytest.raises(PermissionDenied, match="steered"):
        await ada.send("map://beta/shy", delivery="inject")
    with pytest.raises(PermissionDenied, match="rules"):
        await caged.send("map://beta/shy")
    with pytest.raises(DeliveryFailed, match="does not accept"):
        await ada.request("map://beta/shy")


async def test_an_address_in_this_system_is_delivered_here(systems):
    alpha, _ = systems
    ada, eve = await alpha.join("ada"), await alpha.wire_agent("eve")

    await ada.send("map://alpha/eve", 1)

    assert (await until(lambda: eve.messages))[0]["from"] == "ada"
