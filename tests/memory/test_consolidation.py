from tests.memory.support import NO_EMBEDDER, contents, eventually

TALK = [
    "Hi!",
    "The database migration is planned for Friday.",
    "Ok.",
    "The migration needs a database backup first. Any questions?",
    "Lunch was good.",
]
OLD_TALK = [{"content": text, "tier": "short", "created_at": "2024-01-01", "channel_id": "c"} for text in TALK]


async def test_an_extractive_summary_cites_what_matters(ada):
    ids = await ada.memory.store_many(TALK)
    summary = await ada.memory.summarize(sentences=1)

    assert (summary.items_processed, summary.model) == (5, None)
    assert (summary.summary, summary.ids) == (f"The migration needs a database backup first. [{ids[3]}]", ids[3:4])
    assert (await ada.memory.summarize("lunch")).ids == ids[4:]
    assert (await ada.memory.summarize(namespace="empty")).items_processed == 0


async def test_a_model_writes_the_summary_unless_it_is_down(start_node, models):
    node = await start_node(memory=NO_EMBEDDER | {"summaries": {"url": f"{models.url}/v1", "model": "small"}})
    ada = await node.join("ada")
    ids = await ada.memory.store_many(TALK)
    models.reply = "Back up, then migrate [4, 2]. See [99]."

    written = await ada.memory.summarize()
    assert written.summary == f"Back up, then migrate [{ids[3]}][{ids[1]}]. See [99]."
    assert (written.ids, written.model) == ([ids[3], ids[1]], "small")
    assert TALK[1] in models.requests[0][2]["messages"][1]["content"]

    models.down = True
    extracted = await ada.memory.summarize()
    assert extracted.model is None and "503" in extracted.problem and ids[3] in extracted.ids


async def test_duplicates_merge_and_different_facts_do_not(ada, bob):
    merged = ["The deploy key is in the vault.", "Backups run every night at two o'clock"]
    kept = [
        "deploy key is in vault!",
        "Backups always run every night at two o'clock",
        "The staging server listens on port 8080",
        "The staging server listens on port 8081",
        "Our customer in Oslo does want the report",
        "Our customer in Oslo does not want the report",
        "Ada owes Bob ten euros",
        "Bob owes Ada ten euros",
        "The balance is -5",
        "The balance is 5",
    ]
    await ada.memory.store_many(merged + kept)
    await ada.memory.store(kept[0], share_with=["bob"])

    assert (await ada.memory.consolidate()).merged == 2
    assert contents(await ada.memory.recent())[::-1] == [*kept, kept[0]]


async def test_old_short_memories_fold_and_forgetting_one_takes_the_summary_along(ada):
    ids = await ada.memory.store_many(OLD_TALK)
    await ada.memory.store("fresh", tier="short", channel_id="c")

    done = await ada.memory.consolidate()
    fresh, summary = await ada.memory.recent()
    assert (done.folded, done.summaries, fresh.content) == (5, [summary.id], "fresh")
    assert (summary.kind, summary.tier, summary.meta["folded"]) == ("summary", "mid", ids)
    assert "backup" in summary.content and (await ada.memory.consolidate()).folded == 0

    assert await ada.memory.forget(ids[3]) == 2
    assert await ada.memory.query("backup") == []
    assert contents(await ada.memory.recent())[::-1] == [*TALK[:3], TALK[4], "fresh"]


async def test_consolidation_runs_on_a_schedule_for_each_owner_apart(start_node):
    node = await start_node(memory=NO_EMBEDDER | {"consolidate_seconds": 0.05})
    for name in ("ada", "bob"):
        agent = await node.join(name)
        ids = await agent.memory.store_many(OLD_TALK)
        [summary] = await eventually(agent.memory.recent, lambda items: len(items) == 1)
        assert summary.meta["folded"] == ids
