"""A Pydantic AI agent on the node. It answers questions, and its tools are the SDK: memory and its teammates.

pip install "pydantic-ai-slim[anthropic]"
python examples/pydantic_ai_agent.py anthropic:claude-sonnet-4-5      # or `test`, which needs no key
mapnode send researcher "Which database did we choose?" --wait 60s
"""

import asyncio
import sys
from contextlib import suppress

from pydantic_ai import Agent, RunContext

import map_sdk

researcher = Agent(
    deps_type=map_sdk.Agent,
    instructions="You answer questions for a team of agents. Look in your memory first, then ask a teammate.",
)


@researcher.tool
async def recall(context: RunContext[map_sdk.Agent], query: str) -> list[object]:
    """Search your memory."""
    return [memory.content for memory in await context.deps.memory.query(query)]


@researcher.tool
async def teammates(context: RunContext[map_sdk.Agent]) -> dict[str, str | None]:
    """The agents that are online, with their roles."""
    return {agent.id: agent.role for agent in await context.deps.agents(online=True) if agent.id != context.deps.id}


@researcher.tool
async def ask(context: RunContext[map_sdk.Agent], teammate: str, question: str) -> object:
    """Ask a teammate, by id, and wait for the answer."""
    try:
        return (await context.deps.request(teammate, question)).payload
    except map_sdk.MapError as error:
        return f"No answer: {error}"


async def main(model: str) -> None:
    async with map_sdk.connect(name="researcher", role="researcher", description="Answers questions") as me:

        @me.on_message
        async def answer(message: map_sdk.Message) -> str:
            result = await researcher.run(str(message.payload), deps=me, model=model)
            await me.memory.store({"question": message.payload, "answer": result.output}, author=message.sender)
            return result.output

        print(f"{me.id} is ready", flush=True)
        await me.run_forever()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(sys.argv[1] if sys.argv[1:] else "test"))
