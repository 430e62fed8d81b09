"""Only `long` memories are checked: the others are gone years later."""

CONTENT = {"text": "Релізи виходять щоп'ятниці, see OPS-42"}


async def fill(node):
    ada, _ = await node.join("memory-ada"), await node.join("memory-bob")
    old = await ada.memory.store("Releases are on Mondays", tier="long")
    await ada.memory.store(
        CONTENT,
        tier="long",
        namespace="team",
        channel_id="dev",
        author="Olena",
        created_at="2025-11-24T12:34:56Z",
        metadata={"old": old},
        supersedes=old,
        share_with=["memory-bob"],
        attachments=[{"caption": "a calendar", "data": b"\x89PNG"}],
        idempotency_key="releases",
    )
    await ada.memory.ingest("# Backups\nThey run nightly.", source="guide.md")
    await ada.memory.store("passing thought", tier="short")


async def check(node):
    memory = (await node.client()).memory
    for query in ("реліз", "OPS-42", "calendars", "Olena"):
        found = await memory.query(query, agent_id="memory-bob", namespace="team", channel_id="dev")
        assert [item.content for item in found] == [CONTENT]
    item = await memory.get(found[0].id, agent_id="memory-ada")
    assert (item.attachments[0].data, item.created_at.year) == (b"\x89PNG", 2025)
    assert (await memory.get(item.meta["old"], agent_id="memory-ada")).superseded_by == item.id
    assert await memory.store("again", agent_id="memory-ada", idempotency_key="releases") == item.id
    [part] = await memory.query("nightly backup", agent_id="memory-ada", source="guide.md")
    assert part.content == "Backups\n\nThey run nightly."
