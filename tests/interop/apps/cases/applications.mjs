// Published applications, each driven through its own MAP code. Only what lies behind that code is a stand-in.
import assert from 'node:assert/strict';
import { EventEmitter } from 'node:events';

// By path, since the packages do not export these modules.
const load = (path) => import(new URL(`../node_modules/${path}`, import.meta.url));
const withToken = (t) => `${t.url}?token=${t.token}`;

// Loading takes longer than a case may on a busy machine.
const { createMAPSidecar } = await load('macro-agent/dist/map/sidecar.js');
const { createMAPClient } = await load('opentasks/dist/providers/map-client-factory.js');
const { createMAPProvider } = await load('opentasks/dist/providers/map.js');
const { MapClient } = await load('agent-inbox/dist/map/map-client.js');
const { InMemoryStorage } = await load('agent-inbox/dist/storage/memory.js');

async function agentsIn(client, filter) {
  return (await client.listAgents({ filter })).agents;
}

export default {
  async 'macro-agent registers its swarm, reports checkpoints and takes part in mail'(t) {
    const client = await t.client(), scope = `swarm:${t.id('demo')}`, role = t.id('role');
    const forwarded = [];
    let lifecycle;
    const sidecar = createMAPSidecar({
      agentManager: { onLifecycleEvent: (callback) => { lifecycle = callback; return () => {}; } },
      agentStore: {},
      tasksAdapter: {},
      inboxAdapter: { registerAgent: async () => {}, send: async (...message) => { forwarded.push(message); } },
    }, { server: new URL(t.url).origin, token: t.token, scope, reconnection: { enabled: false } });
    t.later(() => sidecar.stop());
    await sidecar.start();
    assert.ok(sidecar.connected, 'the sidecar did not connect');
    const [self] = await agentsIn(client, { scopes: [scope] });
    assert.deepEqual([self.role, self.metadata.type], ['sidecar', 'macro-agent-sidecar']);

    const member = await t.agent({ scopes: [scope] });
    const workers = ['one', 'two'].map((name) => ({ id: `local-${name}`, name, role, task_id: `task-${name}` }));
    for (const agent of workers) lifecycle({ type: 'spawned', agent });
    await t.until(async () => (await agentsIn(client, { roles: [role] })).length === 2, 'both workers registering');
    assert.deepEqual((await agentsIn(client, { roles: [role] })).map((a) => a.ownerId), [self.ownerId, self.ownerId]);
    await t.until(() => member.inbox.length === 2, 'the tasks reaching the scope');
    assert.deepEqual(member.inbox.map((m) => [m.from, m.payload.task.id]), [[self.id, 'task-one'], [self.id, 'task-two']]);

    const id = t.id('checkpoint'), session = t.id('session');
    const reported = await sidecar.reportCheckpoint({
      id, session_id: session, agent: 'one', branch: null, files_touched: ['a.py'], checkpoints_count: 1, metadata: { phase: 'active' },
    });
    assert.equal(reported?.ok, true);
    const { checkpoints: [kept] } = await client.callExtension('trajectory/list', { filter: { sessionId: session } });
    assert.deepEqual([kept.id, kept.agentId, kept.metadata, kept._meta.files_touched], [id, self.id, { phase: 'active' }, ['a.py']]);

    const conversationId = (await member.createConversation({ initialParticipants: [{ id: self.id }] })).conversation.id;
    await member.recordTurn({ conversationId, contentType: 'data', content: { type: 'work', body: { step: 1 } } });
    await t.until(() => forwarded.length, "the turn reaching macro-agent's inbox");
    assert.deepEqual(forwarded[0][2], { type: 'data', schema: 'work', data: { step: 1 }, _conversationId: conversationId });
    await sidecar.postMailTurn(conversationId, 'local-one', 'done');
    const turn = await t.until(async () => (await member.listTurns({ conversationId })).turns[1], "the sidecar's turn");
    assert.deepEqual([turn.participant, turn.contentType, turn.content], [self.id, 'text/plain', 'done']);

    lifecycle({ type: 'stopped', agent: workers[0], reason: 'completed' });
    await t.until(async () => (await agentsIn(client, { roles: [role] })).length === 1, 'the first worker leaving');
    await sidecar.stop();
    assert.deepEqual(await agentsIn(client, { ownerId: self.ownerId }), []);
  },

  async 'opentasks keeps its tasks on the node'(t) {
    const client = await t.client(), scope = t.id('scope'), assignee = t.id('alice');
    const link = await createMAPClient({ server: withToken(t), scope });
    assert.ok(link, 'opentasks did not connect');
    t.later(link.disconnect);
    const provider = createMAPProvider({ client: link.client });
    const { id } = await provider.create({ type: 'task', title: 'review', content: 'the parser', priority: 2 });
    await provider.assignTask(id, assignee);
    await provider.transitionTask(id, 'start');
    await provider.update(id, { title: 'review again', metadata: { round: 2 } });
    assert.equal((await provider.get(id)).title, 'review again');
    const { tasks } = await client.listTasks({ filter: { assignee } });
    assert.deepEqual(
      tasks.map((x) => [x.id, x.title, x.description, x.status, x.meta]),
      [[id, 'review again', 'the parser', 'in_progress', { provider: 'opentasks', priority: 2, round: 2 }]]);

    const member = await t.agent({ scopes: [scope] }), heard = [];
    link.client.onTaskEvent((event) => heard.push(event.type));
    await member.send({ scope }, { type: 'task.status', taskId: id });
    link.send('task.completed', { taskId: id });
    await t.until(() => heard.includes('task.status') && member.inbox.length, 'task events crossing the scope');
  },

  async 'agent-inbox sends to {agentId} and stores what it receives'(t) {
    const client = await t.client(), other = await t.agent(), scope = t.id('scope'), storage = new InMemoryStorage();
    const inbox = new MapClient(storage, undefined, new EventEmitter());
    assert.ok(await inbox.connect({ enabled: true, server: withToken(t), scope }), 'agent-inbox did not connect');
    t.later(() => inbox.disconnect());
    const [self] = await agentsIn(client, { scopes: [scope] });
    assert.equal(self.role, 'inbox');
    const { message } = await t.reaches((p) => inbox.sendViaMap({ agentId: other.agentId }, p), { to: { other } });
    assert.equal(message.from, self.id);
    await t.reaches((p) => inbox.sendViaMap({ agentId: other.agentId, scope }, p), { to: { other } });
    await other.send({ agentId: self.id }, 'hello', { priority: 'high' });
    const stored = await t.until(() => storage.getInbox(self.id)[0], 'the message being stored');
    assert.deepEqual([stored.sender_id, stored.content.text, stored.importance], [other.agentId, 'hello', 'high']);
  },
};
