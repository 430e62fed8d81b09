"""Whatever is sent, the node never answers with an internal error, and a bystander notices nothing."""

import json
import random

import pytest

from tests.support.wire import Refused, until

ODD = [None, True, 0, -1, 1.5, 2**63, 1e300, "", "a", "b", "team", "\0", "é" * 300, "*", "[", "map://x/y", [], [[]], {}]
WORDS = ["a", "b", "team", "worker", "busy", "stopped", "guaranteed", "inject", "one", "bearer"]
# These end the session, would rightly reach the bystander, or wait on something outside the node.
SKIPPED = ("map/disconnect", "map/session/close", "x-admin/", "x-federation/", "trajectory/content", "x-memory/")
ADDRESSES = ["a", "b", {"scope": "team"}, {"role": "worker"}, {"children": True}, {"system": True}, {"gateway": "g"}]
META = {
    "delivery": ["guaranteed", "inject", 1],
    "ttlMs": [0, 1e9, "x"],
    "_meta": [{"pick": "one"}, {"idempotencyKey": "k"}, 3],
}


def value_for(schema, schemas, chance, depth=0):
    """Mostly what the schema asks for, so that handlers are reached, and now and then anything."""
    if chance.random() < 0.07 or depth > 4:
        return chance.choice(ODD)
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    if options := schema.get("anyOf"):
        return value_for(chance.choice(options), schemas, chance, depth)
    if "enum" in schema:
        return chance.choice(schema["enum"])
    match schema.get("type"):
        case "object" if "properties" in schema:
            wanted = [name for name in schema["properties"] if name in schema["required"] or chance.random() < 0.3]
            return {name: value_for(schema["properties"][name], schemas, chance, depth + 1) for name in wanted}
        case "array":
            return [
                value_for(schema.get("items") or {}, schemas, chance, depth + 1) for _ in range(chance.randrange(3))
            ]
        case "string":
            return chance.choice(WORDS)
        case "integer" | "number":
            return chance.choice([0, 1, 5, 2**53])
        case "boolean":
            return chance.random() < 0.5
    return {chance.choice([*WORDS, "tags", "capabilities", "persistentId", "x-steering"]): chance.choice(ODD)}


@pytest.mark.parametrize("seed", range(3))
async def test_arbitrary_params_never_give_an_internal_error(node, seed):
    chance = random.Random(seed)
    bystander = await node.wire_agent("bystander", token=await node.token("other"), visibility="parent-only")
    callers = [await node.wire_agent("a"), await node.wire_agent("b", role="worker", confirms=True), await node.wire()]
    document = await callers[0].call("rpc.discover")
    methods = [method for method in document["methods"] if not method["name"].startswith(SKIPPED)]
    spellings = {"map/agents/register": "map/agent.register", "map/send": "map/broadcast"}
    succeeded = set()
    for _ in range(1200):
        method = chance.choice(methods)
        required = [field["name"] for field in method["params"] if field["required"]]
        schema = {
            "type": "object",
            "required": required,
            "properties": {f["name"]: f["schema"] for f in method["params"]},
        }
        params = value_for(schema, document["components"]["schemas"], chance)
        params = params if isinstance(params, dict) else {"to": params}
        name = method["name"]
        if name in ("map/send", "map/inject") and chance.random() < 0.7:
            meta = {key: chance.choice(values) for key, values in META.items() if chance.random() < 0.4}
            params |= {"to": chance.choice(ADDRESSES), "meta": meta, "from": None}
        if name in ("map/connect", "map/authenticate", "map/auth/refresh"):
            params = {
                key: value
                for key, value in params.items()
                if key not in ("auth", "credential", "token", "credentials", "key")
            }
        try:
            await chance.choice(callers).call(spellings.get(name, name) if chance.random() < 0.2 else name, params)
            succeeded.add(name)
        except Refused as error:
            assert error.code != -32603, (name, params)

    await bystander.call("map/send", to="bystander", payload="still here")
    await until(lambda: "still here" in bystander.payloads)
    # A council's opportunity rightly reaches every agent.
    others = [each for each in bystander.payloads if each != "still here"]
    assert [each for each in others if not (isinstance(each, dict) and each.get("type") == "council.opportunity")] == []
    assert len(succeeded) > 12


async def test_mangled_frames_never_give_an_internal_error(node):
    chance = random.Random(1)
    wire, bystander = await node.wire_agent("a"), await node.wire_agent("bystander")
    params = {
        "to": {"agents": ["a"]},
        "payload": {"é": [1, '"']},
        "meta": {"ttlMs": 5, "_meta": {"idempotencyKey": "k"}},
    }
    whole = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "map/send", "params": params}, ensure_ascii=False).encode()
    for _ in range(3000):
        frame = bytearray(chance.choice([whole, b"[%b,%b]" % (whole, whole)]))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(frame))
            frame[at : at + chance.randrange(4)] = chance.choice(
                [b"", b'"', b"[", b"}", b"\xc3", b"\\", b"1e999", b"null", b","]
            )
        await wire.send(bytes(frame))
    await wire.settle()
    await bystander.settle()

    assert sum("-32700" in text for text in wire.texts) > 500
    assert not [text for text in wire.texts if "-32603" in text]
    assert not bystander.messages
