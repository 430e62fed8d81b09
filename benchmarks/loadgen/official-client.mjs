#!/usr/bin/env node
/** The official client at both ends, for comparison with benchmarks/sdk.py, which it mirrors. Reads the payload from standard input, and prints messages a second. */
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { AgentConnection } from "@multi-agent-protocol/sdk";
import { WebSocket } from "ws";
import { loopbackUrl } from "./lib/socket.mjs";

globalThis.WebSocket ??= WebSocket;

const [url, pairs, inFlight, seconds] = [loopbackUrl(process.argv[2]).href, ...process.argv.slice(3).map(Number)];
const payload = JSON.parse(readFileSync(0, "utf8"));
let received = 0;

for (let pair = 0; pair < pairs; pair++) {
  const sender = await AgentConnection.connect(url, { name: `sender-${pair}` });
  const receiver = await AgentConnection.connect(url, { name: `receiver-${pair}` });
  receiver.onMessage((message) => void (message.payload.text && received++));
  for (let lane = 0; lane < inFlight; lane++) {
    (async () => {
      for (;;) await sender.sendToAgent(receiver.agentId, payload);
    })();
  }
}
await sleep(1000);
const [before, began] = [received, performance.now()];
await sleep(seconds * 1000);
console.log(((received - before) * 1000) / (performance.now() - began));
process.exit(0);
