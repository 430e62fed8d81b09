// Run by federation.py, which writes the nodes' URLs and tokens to standard input.
import assert from 'node:assert/strict';
import { createHash, createPrivateKey, createPublicKey, sign, verify } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { WebSocket } from 'ws';
import * as sdk from '@multi-agent-protocol/sdk';

globalThis.WebSocket ??= WebSocket;

const given = JSON.parse(readFileSync(0, 'utf8'));
const page = readFileSync(new URL('../../docs/federation.md', import.meta.url), 'utf8');
const vectors = JSON.parse(page.match(/### Test vectors.*?```json\n(.*?)```/s)[1]);
const jwk = { kty: 'OKP', crv: 'Ed25519', x: vectors.publicKey };

// Written from the manual's description alone.
function signedBytes(f, message) {
  const parts = ['map-envelope-1', f.keyId, f.sourceSystem, f.targetSystem, f.id, f.originTimestamp, f.expiresAt, f.maxHops, message];
  return Buffer.concat(parts.flatMap((part) => {
    const bytes = Buffer.from(String(part));
    const length = Buffer.alloc(4);
    length.writeUInt32BE(bytes.length);
    return [length, bytes];
  }));
}

async function open(Kind, { url, token }, options = {}) {
  const socket = new WebSocket(url);
  await once(socket, 'open');
  const connection = new Kind(sdk.websocketStream(socket), options);
  connection.hello = await connection.connect({ auth: { method: 'bearer', token } });
  return connection;
}

async function agentAt(node) {
  const agent = await open(sdk.AgentConnection, node, { name: 'agent' });
  agent.next = new Promise((resolve) => { agent.onMessage(resolve); });
  return agent;
}

const messageTo = (agent) => ({ id: 'm1', from: 'far', to: { agent: agent.agentId }, timestamp: Date.now(), payload: { n: 1 } });

const cases = {
  "Node's crypto verifies the documented vectors, and not when one is changed"() {
    const key = createPublicKey({ key: jwk, format: 'jwk' });
    assert.ok(vectors.envelopes.length);
    for (const { federation, message } of vectors.envelopes) {
      const signature = Buffer.from(federation.signature, 'base64url');
      assert.equal(federation.keyId, createHash('sha256').update(Buffer.from(jwk.x, 'base64url')).digest('hex').slice(0, 32));
      assert.ok(verify(null, signedBytes(federation, message), key, signature));
      assert.ok(!verify(null, signedBytes(federation, `${message} `), key, signature));
      assert.ok(!verify(null, signedBytes({ ...federation, targetSystem: 'gamma' }, message), key, signature));
    }
  },

  async 'the node takes an envelope that Node signed, once'() {
    const agent = await agentAt(given.alpha);
    const socket = new WebSocket(`${given.signer.url}?token=${given.signer.token}`);
    await once(socket, 'open');
    const payload = messageTo(agent);
    const federation = { ...vectors.envelopes[0].federation, sourceSystem: 'signer', targetSystem: 'alpha', originTimestamp: Date.now(), expiresAt: Date.now() + 60000 };
    const key = createPrivateKey({ key: { ...jwk, d: vectors.privateKey }, format: 'jwk' });
    federation.signature = sign(null, signedBytes(federation, JSON.stringify(payload)), key).toString('base64url');
    const route = async () => {
      socket.send(JSON.stringify({ jsonrpc: '2.0', id: 1, method: 'map/federation/route', params: { systemId: 'alpha', envelope: { payload, federation } } }));
      return JSON.parse((await once(socket, 'message'))[0]);
    };
    assert.equal((await route()).result.routed, true);
    assert.equal((await agent.next).from, 'map://signer/far');
    assert.equal((await route()).error.code, 5003);
  },

  async 'GatewayConnection gets in where no signature is needed, with an envelope or without'() {
    for (const options of [{ routing: { systemId: 'official', trackPath: true } }, {}]) {
      const agent = await agentAt(given.alpha);
      const gateway = await open(sdk.GatewayConnection, given.official, options);
      await gateway.connectToSystem('alpha', given.alpha.url);
      assert.ok(gateway.isSystemConnected('alpha'));
      assert.equal((await gateway.routeToSystem('alpha', messageTo(agent))).routed, true);
      assert.deepEqual([(await agent.next).from, (await agent.next).payload], ['map://official/far', { n: 1 }]);
    }
  },

  async 'and is refused where one is'() {
    const gateway = await open(sdk.GatewayConnection, given.signer, { routing: { systemId: 'signer' } });
    await assert.rejects(gateway.routeToSystem('alpha', messageTo(await agentAt(given.alpha))), { code: 5002 });
  },

  async 'request() and reply() cross systems'() {
    const [client, agent] = [await open(sdk.ClientConnection, given.alpha), await agentAt(given.beta)];
    agent.next.then((message) => agent.reply(message, { doubled: message.payload.n * 2 }));
    const answer = await client.request({ system: 'beta', agent: agent.agentId }, { n: 21 }, { timeout: 15000 });
    assert.deepEqual([answer.from, answer.payload], [`map://beta/${agent.agentId}`, { doubled: 42 }]);
  },
};

let failed = 0;
for (const [title, run] of Object.entries(cases)) {
  try {
    await run();
    console.log(`ok      ${title}`);
  } catch (error) {
    failed += 1;
    console.log(`FAILED  ${title}\n${error.stack}`);
  }
}
process.exit(failed ? 1 : 0);
