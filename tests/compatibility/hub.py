"""Stored mail, tasks and checkpoints."""


async def fill(node):
    ada, bob = await node.join("hub-ada"), await node.join("hub-bob")
    chat = (await ada.mail.create("hub plan", ["hub-bob"], invite_only=True, metadata={"n": 1})).id
    root = await ada.mail.say(chat, "one")
    thread = await bob.mail.create_thread(chat, root.id, "details")
    await bob.mail.say(chat, {"n": 2}, thread=thread.id, in_reply_to=root.id, visible_to=["hub-ada"])
    await ada.mail.say(chat, "aside", visible_to=[])
    await ada.mail.close(chat)
    await ada.tasks.create("review", task_id="hub-task", assignee="hub-bob")
    await bob.tasks.complete("hub-task", {"passed": True})
    await ada.trajectory.checkpoint("step", checkpoint_id="hub-checkpoint", session_id="s", metadata={"files": ["a"]})


async def check(node):
    ada, bob = await node.join("hub-ada"), await node.join("hub-bob")
    [chat] = await ada.mail.conversations(participant_id="hub-bob")
    assert (chat.subject, chat.status, chat.metadata) == ("hub plan", "completed", {"n": 1})
    assert [turn.content for turn in await ada.mail.turns(chat.id)] == [{"text": "one"}, {"n": 2}, {"text": "aside"}]
    assert [turn.content for turn in await bob.mail.turns(chat.id)] == [{"text": "one"}, {"n": 2}]
    assert [(thread.subject, thread.turn_count) for thread in await ada.mail.threads(chat.id)] == [("details", 1)]
    [task] = await bob.tasks.list(assignee="hub-bob")
    assert (task.id, task.status, task.meta) == ("hub-task", "completed", {"result": {"passed": True}})
    [checkpoint] = await bob.trajectory.checkpoints(agent_id="hub-ada")
    assert (checkpoint.id, checkpoint.label, checkpoint.metadata) == ("hub-checkpoint", "step", {"files": ["a"]})
