// Tasks, mail, trajectories and permissions through the official client.
import assert from 'node:assert/strict';

const text = (value) => ({ contentType: 'text', content: { text: value } });
const texts = (turns) => turns.map((turn) => turn.content.text);

async function conversation(t) {
  const host = await t.agent(), guest = await t.agent();
  const created = await host.createConversation({ initialParticipants: [{ id: guest.agentId }], initialTurn: text('one') });
  return { host, guest, first: created.initialTurn, conversationId: created.conversation.id };
}

export default {
  async 'tasks page, filter by several statuses and publish completion'(t) {
    const client = await t.client(), worker = await t.agent(), assignee = worker.agentId;
    const sub = await t.watch(client, { eventTypes: ['task.completed'], fromAgents: [assignee] });
    const ids = [t.id(), t.id(), t.id()];
    for (const id of ids) await client.createTask({ task: { id, assignee } });
    await worker.updateTask({ taskId: ids[1], status: 'completed' });
    const filter = { assignee, status: ['open', 'blocked'] };
    const first = await client.listTasks({ filter, limit: 1 });
    const second = await client.listTasks({ filter, limit: 1, cursor: first.nextCursor });
    assert.deepEqual([first.tasks[0].id, first.hasMore, second.tasks[0].id, second.hasMore], [ids[0], true, ids[2], false]);
    await t.until(() => sub.events.some((e) => e.data.taskId === ids[1]), 'task.completed');
    await t.refused(client.updateTask({ taskId: t.id(), status: 'open' }), 14001);
  },

  async 'a client joins, catches up, hears turns and leaves'(t) {
    const { host, first, conversationId } = await conversation(t), client = await t.client();
    await t.refused(client.recordTurn({ conversationId, ...text('early') }), 10002);
    await host.recordTurn({ conversationId, ...text('two') });
    const sub = await t.watch(client, { mail: { conversationId, contentType: 'text' } });
    const joined = await client.joinConversation({ conversationId, catchUp: { from: first.id, includeSummary: true } });
    assert.deepEqual([texts(joined.history), joined.participant.type, typeof joined.summary], [['two'], 'user', 'string']);
    await t.refused(client.joinConversation({ conversationId }), 10007);
    await host.recordTurn({ conversationId, ...text('aside'), visibility: { type: 'private' } });
    await host.recordTurn({ conversationId, ...text('three') });
    await t.until(() => sub.events.length, 'mail.turn.added');
    assert.deepEqual(texts(sub.events.map((e) => e.data.turn)), ['three']);
    assert.equal((await client.leaveConversation(conversationId)).success, true);
    await t.refused(client.listTurns({ conversationId }), 10002);
  },

  async 'threads, statistics, replay and summary'(t) {
    const { host, guest, first, conversationId } = await conversation(t);
    const { thread } = await guest.createThread({ conversationId, rootTurnId: first.id });
    await guest.recordTurn({ conversationId, threadId: thread.id, ...text('the parser is slow') });
    assert.equal((await host.listThreads({ conversationId })).threads[0].turnCount, 1);
    const { stats } = await host.getConversation(conversationId, { stats: true });
    assert.deepEqual(stats, { totalTurns: 2, turnsByContentType: { text: 2 }, activeParticipants: 2, threadCount: 1 });
    const replayed = await host.replayConversation({ conversationId, fromTurnId: first.id });
    assert.deepEqual([texts(replayed.turns), replayed.missedCount], [['the parser is slow'], 1]);
    assert.match((await host.getConversationSummary({ conversationId })).summary, /parser/);
    await host.closeConversation(conversationId);
    await t.refused(guest.recordTurn({ conversationId, ...text('late') }), 10001);
  },

  async 'an invited participant reads the turns meant for it, newest first'(t) {
    const { host, guest, conversationId } = await conversation(t), judge = await t.agent();
    const invited = await host.inviteToConversation({ conversationId, participant: { id: judge.agentId, role: 'moderator' } });
    assert.deepEqual([invited.invited, invited.participant.role], [true, 'moderator']);
    await host.recordTurn({ conversationId, ...text('role'), visibility: { type: 'role', roles: ['moderator'] } });
    await host.recordTurn({ conversationId, ...text('named'), visibility: { type: 'participants', ids: [guest.agentId] } });
    assert.deepEqual(texts((await judge.listTurns({ conversationId, order: 'desc' })).turns), ['role', 'one']);
    const got = await guest.getConversation(conversationId, { participants: true, recentTurns: 5, threads: true });
    assert.deepEqual([texts(got.recentTurns), got.participants.length, got.threads], [['one', 'named'], 3, []]);
    await host.closeConversation(conversationId, 'done');
    const { conversations } = await judge.listConversations({ filter: { participantId: judge.agentId, status: ['completed'] } });
    assert.deepEqual(conversations.map((each) => each.id), [conversationId]);
  },

  async 'a message arrives though its turn cannot be stored'(t) {
    const sender = await t.agent(), other = await t.agent();
    await t.reaches((p) => sender.sendWithMail({ agent: other.agentId }, p, t.id('none')), { to: { other } });
  },

  async 'content is fetched from the agent that reported the checkpoint'(t) {
    const agent = await t.agent({ capabilities: { trajectory: { canServeContent: true } } }), client = await t.client();
    agent.onNotification('trajectory/content.request', ({ request_id, checkpoint_id }) =>
      agent.sendNotification('trajectory/content.response', { request_id, transcript: checkpoint_id, prompts: 'p' }));
    const checkpointId = t.id('checkpoint');
    await agent.callExtension('trajectory/checkpoint', { checkpoint: { id: checkpointId, agentId: agent.agentId } });
    const { content } = await client.callExtension('trajectory/content', { checkpointId, include: ['transcript'] });
    assert.deepEqual(content, { checkpointId, streaming: false, artifacts: { transcript: checkpointId } });
    await t.refused(client.callExtension('trajectory/get', { checkpointId: t.id() }), 13001);
  },

  async 'an ordinary client changes nobody\'s permissions'(t) {
    const client = await t.client(), other = await t.client();
    const permissions = { messaging: { canSend: false } };
    await t.refused(client.callExtension('map/permissions/update', { clientId: other.hello.participantId, permissions }), 1003);
  },
};
