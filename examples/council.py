"""Nine agents form a council. One dies and is replaced, and then they vote and deliver an artifact.

Each agent is a process of its own: `python council.py FOLDER NAME` runs one.
"""

import asyncio
import sys

from scratch_node import scratch_node

from map_sdk import Client, Message, Subscription, connect

AGENTS = {
    "planner": ["planning", "coordination"],
    "architect": ["architecture", "design", "code_analysis"],
    "server-dev": ["backend", "api", "go_development"],
    "web-dev": ["frontend", "javascript"],
    "tester": ["testing", "code_review"],
    "auditor": ["security", "threat_modelling"],
    "operator": ["devops", "ci"],
    "writer": ["documentation", "writing"],
    "understudy": ["security_audit", "cryptography"],
}
DESIGN = "# Storage\n\nLinks are kept in one table, keyed by a random slug of seven letters.\n"


async def serve(folder: str, name: str) -> None:
    """One agent: it volunteers, does as it is asked, and votes."""
    async with connect(data=folder, name=name, capabilities=AGENTS[name]) as agent:
        councils = agent.councils

        @agent.on_message
        async def handle(message: Message) -> None:
            match message.payload:
                case {"type": "draft", "council_id": council_id}:
                    await councils.discuss(council_id, "question", "Is one table enough?")
                    design = await councils.submit(council_id, "design.md", DESIGN, type="design")
                    vote = await councils.propose(council_id, "Adopt the design", artifact=design.ucxl_address)
                    await councils.vote(council_id, vote.proposal_id, "yes")
                case {"type": "council.proposal", "council_id": council_id, "proposal_id": proposal_id}:
                    worried = name == "tester"
                    if worried:
                        await councils.discuss(council_id, "concern", "It says nothing of slugs that collide.")
                    await councils.vote(council_id, proposal_id, "no" if worried else "yes")

        await councils.volunteer()
        print("ready", flush=True)
        await agent.run_forever()


async def narrate(events: Subscription, until: str) -> None:
    while True:
        event = await events.next(timeout=60)
        data = event.data
        match event.type:
            case "council.role.claimed":
                print(f"  {data['agent_id']} takes {data['role_name']}")
            case "council.role.vacated":
                print(f"  {data['role_name']} is vacant: {data['agent_id']}'s lease has {data['reason']}")
            case "council.activated" | "council.degraded":
                print(f"  the council is {data['status']}")
            case "council.artifact.submitted":
                print(f"  {data['agent_id']} submits {data['name']}, version {data['version']}")
            case "council.ballot.cast":
                print(f"  {data['agent_id']} votes {data['choice']}")
            case "council.proposal.closed":
                print(f"  {data['title']!r} is {data['status']}, {data['tally']['yes']} to {data['tally']['no']}")
        if event.type == until:
            return


async def convene(convener: Client, processes: dict[str, asyncio.subprocess.Process]) -> None:
    events = await convener.subscribe(event_types=["council.*"])
    print("\nA council is called for a link shortener.")
    council_id = (await convener.councils.create("Link shortener", "Shorten links.", lease_seconds=1)).council_id
    await narrate(events, until="council.activated")

    seats = {seat.role_name: seat for seat in (await convener.councils.get(council_id)).seats}
    expert = seats["security-expert"]
    assert expert.agent_id and expert.claim
    print(f"\n{expert.agent_id} claimed with a confidence of {expert.claim.confidence}: {expert.claim.reasoning}")
    print("Now its process is killed.")
    processes[expert.agent_id].kill()
    await narrate(events, until="council.activated")

    print("\nThe architect is asked for a design.")
    await convener.send("architect", {"type": "draft", "council_id": council_id})
    await narrate(events, until="council.proposal.closed")

    design = await convener.councils.artifact(council_id, "design.md")
    council = await convener.councils.close(council_id)
    print(f"\nThe council is {council.status}. Its design is {design.status}:")
    print(f"  {design.ucxl_address}\n  {design.content_hash}")


async def main(folder: str) -> None:
    async with connect(data=folder) as convener:
        processes: dict[str, asyncio.subprocess.Process] = {}
        try:
            for name in AGENTS:
                command = (sys.executable, __file__, folder, name)
                processes[name] = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
            await asyncio.gather(*(each.stdout.readline() for each in processes.values() if each.stdout))
            await convene(convener, processes)
        finally:
            for process in processes.values():
                if process.returncode is None:
                    process.kill()
                await process.wait()


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(serve(*sys.argv[1:]))
    else:
        with scratch_node() as node:
            asyncio.run(main(node.folder))
