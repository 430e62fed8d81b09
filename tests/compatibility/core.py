import pytest

from map_sdk import AlreadyExists, AuthFailed

NAME = "core-ада"


async def fill(node):
    sender = await node.join(NAME, role="lead", metadata={"k": [1.5, None]})
    await sender.create_scope("core-team", join_policy="invite", visibility="members")
    await sender.join("core-team")
    await (await node.join("core-away", parent=NAME)).close()
    await sender.send("core-away", {"first": "привіт"}, idempotency_key="core-key")
    await sender.send("core-away", "second", priority="high")
    await sender.send({"role": "core-worker"}, "job", pick="one")
    gone = await node.join("core-gone", token=await node.token("core-other"), visibility="system")
    await gone.send("core-gone", "dead")
    await gone.unregister()
    admin = await node.admin()
    (node.folder / "core-revoked.token").write_text(await node.token("core-revoked"))
    await admin.call("x-admin/tokens/revoke", {"token": "core-revoked"})


async def check(node):
    sender, admin = await node.join(NAME), await node.admin()
    assert (sender.info.role, sender.info.metadata, sender.info.children) == ("lead", {"k": [1.5, None]}, ["core-away"])
    assert await sender.members("core-team") == [NAME]
    away, worker = await node.join("core-away"), await node.join("core-worker", role="core-worker")
    assert [(await away.receive(20)).payload for _ in range(2)] == [{"first": "привіт"}, "second"]
    assert (await worker.receive(20)).payload == "job"
    sent = await sender.replay(event_types=["message_sent"], from_agents=["core-*"])
    assert [event.data["message"]["payload"] for event in sent] == [{"first": "привіт"}, "second", "job"]
    [letter] = (await admin.call("x-admin/dead-letters/list", {"recipient": "core-gone"}))["deadLetters"]
    assert (letter["reason"], letter["message"]["payload"]) == ("recipient_removed", "dead")
    assert (await sender.send("core-away", "again", idempotency_key="core-key")).message_id == sent[0].data["messageId"]
    with pytest.raises(AlreadyExists):
        await node.join("core-gone")
    with pytest.raises(AuthFailed):
        await node.client(token=(node.folder / "core-revoked.token").read_text())
