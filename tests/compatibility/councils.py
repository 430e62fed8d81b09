"""Stored councils: one that is complete, and one that was cancelled."""


async def fill(node):
    ada, bob = await node.join("councils-ada"), await node.join("councils-bob")
    roles = ["lead", {"role_name": "writer", "required_skills": ["prose"]}]
    await ada.councils.create("Manual", "Write it.", council_id="councils-done", core_roles=roles, metadata={"n": 1})
    await ada.councils.claim("councils-done", "lead")
    await bob.councils.claim("councils-done", "writer", capabilities=["prose"], confidence=0.5, reasoning="I write.")
    await bob.councils.discuss("councils-done", "question", "How long?")
    await bob.councils.submit("councils-done", "manual.md", "A draft.")
    artifact = await bob.councils.submit("councils-done", "manual.md", "Feed the axolotl.", type="manual")
    await ada.councils.propose("councils-done", "Publish", artifact=artifact.ucxl_address, proposal_id="publish")
    await ada.councils.vote("councils-done", "publish", "yes", "It is short.")
    await bob.councils.vote("councils-done", "publish", "abstain")
    await ada.councils.close("councils-done", reason="published")

    await ada.councils.create("Sequel", council_id="councils-cancelled")
    await ada.councils.close("councils-cancelled")


async def check(node):
    bob = await node.join("councils-bob")
    council = await bob.councils.get("councils-done")
    assert (council.status, council.close_reason, council.metadata) == ("completed", "published", {"n": 1})
    assert [(seat.agent_id, seat.fence) for seat in council.seats] == [("councils-ada", 1), ("councils-bob", 2)]
    assert (council.seats[1].claim.confidence, council.seats[1].claim.reasoning) == (0.5, "I write.")
    assert [each.council_id for each in await bob.councils.list(holder="councils-bob")] == ["councils-done"]
    assert [(r.kind, r.text) for r in await bob.councils.discussion("councils-done")] == [
        ("question", "How long?"),
        ("proposal", "Publish"),
    ]
    proposal = await bob.councils.proposal("councils-done", "publish")
    assert (proposal.status, [ballot.choice for ballot in proposal.ballots]) == ("accepted", ["yes", "abstain"])
    artifact = await bob.councils.artifact(proposal.artifact)
    assert (artifact.version, artifact.status, artifact.content) == (2, "accepted", "Feed the axolotl.")
    assert (await bob.councils.artifact("councils-done", "manual.md", 1)).content == "A draft."
    [found] = await (await node.admin()).memory.query("axolotl", scope=council.scope_id, limit=1)
    assert found.meta["ucxl_address"] == artifact.ucxl_address
    assert (await bob.councils.get("councils-cancelled")).status == "cancelled"
