// The official TypeScript client: npm install @multi-agent-protocol/sdk ws
// Run with MAP_TOKEN=$(mapnode token create js) node hello.mjs
import { AgentConnection, ClientConnection } from "@multi-agent-protocol/sdk";
import { WebSocket } from "ws";

globalThis.WebSocket ??= WebSocket; // Node 20 has none.

const url = process.env.MAP_URL ?? "ws://127.0.0.1:7420/map";
const auth = { method: "bearer", token: process.env.MAP_TOKEN };

const agent = await AgentConnection.connect(url, { name: "echo", auth });
// Not awaited: the client's read loop waits for each handler.
agent.onMessage((message) => void agent.reply(message, `${message.payload} to you too`));

const client = await ClientConnection.connect(url, { auth });
console.log((await client.request({ agent: agent.agentId }, "hello")).payload);
await client.disconnect();
await agent.disconnect();
process.exit(0); // The timer of request() would keep the process for another 30 s.
