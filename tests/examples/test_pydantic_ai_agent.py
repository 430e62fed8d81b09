import asyncio
import json
import sys
from pathlib import Path

from tests.support.process import clean_environment

EXAMPLE = Path(__file__).parents[2] / "examples/pydantic_ai_agent.py"


async def test_the_agent_uses_each_tool_through_the_node_and_remembers_its_answer(start_node):
    """Pydantic AI's test model calls every tool, with "a" for each string, and answers with their results."""
    node = await start_node(memory={"embedder": {"kind": "none"}})
    teammate, asker = await node.join("a", role="archivist"), await node.client()
    teammate.on_message(lambda message: f"you asked: {message.payload}")
    environment = clean_environment(MAPNODE_DATA=str(node.folder), PYDANTIC_AI_NO_BANNER="1", OTEL_SDK_DISABLED="true")
    process = await asyncio.create_subprocess_exec(
        sys.executable, EXAMPLE, "test", env=environment, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await process.stdout.readline() == b"researcher is ready\n"
        await asker.memory.store("Plan a is the one we chose", agent_id="researcher")

        answer = (await asker.request("researcher", "Which plan?", timeout=60)).payload

        tools = {"recall": ["Plan a is the one we chose"], "teammates": {"a": "archivist"}, "ask": "you asked: a"}
        assert json.loads(answer) == tools
        [latest] = await asker.memory.recent(1, agent_id="researcher")
        assert latest.content == {"question": "Which plan?", "answer": answer}
        await asker.stop("researcher")
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()
