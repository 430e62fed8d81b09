import pytest

from tests.support.wire import refused, until


async def test_participant_and_other_addresses(node):
    agent, client, other = await node.wire_agent("a"), await node.wire(), await node.wire()
    expected = [
        ({"agentId": "a"}, ["a"]),
        ({"participant": "a"}, ["a"]),
        ({"agents": ["a", agent.hello["participantId"], "a"]}, ["a"]),
        ({"agent": other.id}, [other.id]),
        ({"participants": "agents"}, ["a"]),
        ({"participants": "clients"}, [other.id]),
        ({"participants": "all"}, ["a", other.id]),
        ({"system": True}, []),
        ({"role": "nobody"}, []),
    ]
    for to, delivered in expected:
        assert (await client.call("map/send", to=to))["delivered"] == delivered, to
    await agent.settle()
    assert agent.messages[0].keys() == {"id", "from", "to", "timestamp"}
    assert (agent.messages[0]["from"], agent.messages[0]["to"]) == (client.id, {"agentId": "a"})


async def test_addresses_that_fail(node):
    await node.wire_agent("a")
    client = await node.wire()
    expected = [
        ({"participant": "x"}, 2000),
        ({"agents": ["a", "x"]}, 2001),
        ({"role": "r", "within": "x"}, 2002),
        ({"agent": "a", "scope": "s"}, 2004),
        ({"system": "beta", "agent": "a"}, 5001),
        ({"parent": True}, 1003),
        ({"parent": False}, -32602),
    ]
    assert [(to, (await refused(client.call("map/send", to=to))).code) for to, _ in expected] == expected


@pytest.mark.parametrize(
    ("takes", "results"),
    [
        ({"inject": True, "interrupt": True}, ["inject", "interrupt", "queue"]),
        ({"interrupt": True}, ["interrupt", "interrupt", "queue"]),
        ({}, ["queue", "queue", "queue"]),
    ],
)
async def test_inject_falls_back_and_says_what_it_did(node, takes, results):
    agent, client = await node.wire_agent("a", capabilities={"x-steering": takes}), await node.wire()
    modes = ["best-effort", "interrupt", "queue"]
    assert [(await client.call("map/inject", agentId="a", content=0, delivery=m))["delivery"] for m in modes] == results
    await agent.settle()
    assert [(m["payload"], m["meta"]["_meta"]["inject"]) for m in agent.messages] == [(0, mode) for mode in modes]


async def test_a_suspended_agent_gets_only_injections_until_it_is_resumed(node):
    agent, client = await node.wire_agent("a", capabilities={"x-steering": {"inject": True}}), await node.wire()
    await client.call("map/agents/suspend", agentId="a")
    assert (await client.call("map/send", to="a", payload="work"))["queued"] == ["a"]
    assert (await client.call("map/send", to="a", payload="hint", meta={"delivery": "inject"}))["steered"] == {
        "a": "inject"
    }
    await agent.settle()
    assert agent.payloads == ["hint"]
    await client.call("map/agents/resume", agentId="a")
    await until(lambda: agent.payloads == ["hint", "work"])


async def test_the_drafts_examples_work_as_written(node):
    boss, worker = await node.wire(kind="agent"), await node.wire_agent("w", role="worker", scopes=["scope_active"])
    me = await boss.call("map/agent.register", name="boss", role="coordinator")
    wanted = {"subtree": me["agentId"], "eventTypes": ["message", "task.completed", "agent.state"]}
    await boss.call("map/subscribe", streams=["messages", "tasks", "state"], filter=wanted)
    child = await boss.call("map/agent.register", name="child", role="helper")
    task = {"type": "task_assignment", "task": {"id": "task_001"}}
    meta = {"priority": "high", "delivery": "inject"}
    await boss.call("map/send", to={"role": "worker", "within": "scope_active"}, payload=task, meta=meta)
    injected = await boss.call(
        "map/inject", to={"agent": "w"}, payload={"content": "c"}, meta=meta | {"delivery": "best-effort"}
    )
    await boss.call("map/broadcast", scope="scope_active", payload="all")
    await boss.call("map/agents/update", agentId=child["agentId"], state="busy")
    graph = await boss.call("map/hierarchy.get", agentId=me["agentId"])
    await until(lambda: len(boss.events) == 4 and len(worker.messages) == 3)

    assert (me["registered"], child["agent"]["parent"], injected["delivery"]) == (True, me["agentId"], "queue")
    assert graph["edges"] == [{"from": me["agentId"], "to": child["agentId"], "type": "parent-child"}]
    assert worker.payloads == [task, {"content": "c"}, "all"]
    assert [(m["meta"]["delivery"], m["meta"]["priority"]) for m in worker.messages[:2]] == [
        ("inject", "high"),
        ("best-effort", "high"),
    ]
    assert [event["type"] for event in boss.events] == ["message", "message", "message", "agent.state"]
    assert boss.events[0]["envelope"]["payload"] == task
    assert (boss.events[3]["agentId"], boss.events[3]["current"]) == (child["agentId"], "busy")
