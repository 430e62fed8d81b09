// The connection to the node: MAP over a WebSocket, which comes back by itself.
import { parseJson } from "./format.js";

const CALL_MS = 30_000;
const HEARTBEAT_MS = 10_000;
const LONGEST_BACKOFF_MS = 2000;
const CREDENTIAL_ENDED = 4401;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** The node's answer was an error. Any other failure of a call means that the node was not reached. */
export class Refusal extends Error {
  constructor({ code, message, data }) {
    super(message);
    Object.assign(this, { code, data });
  }
}

/** One socket, and the JSON-RPC calls on it. */
export class Channel {
  #socket = new WebSocket(new URL("map", location.href).href.replace(/^http/, "ws"));
  #waiting = new Map();
  #nextId = 1;
  #end;

  constructor(onNotification = () => {}) {
    this.closed = new Promise((resolve) => (this.#end = resolve));
    this.opened = new Promise((resolve, reject) => {
      this.#socket.onopen = resolve;
      this.closed.then(() => reject(new Error("The node cannot be reached.")));
    });
    this.#socket.onclose = (event) => this.close(event);
    this.#socket.onmessage = ({ data }) => {
      const frame = parseJson(data);
      if (frame.method) onNotification(frame.method, frame.params);
      else this.#waiting.get(frame.id)?.(frame.error && new Refusal(frame.error), frame.result);
    };
  }

  call(method, params = {}, patience = CALL_MS) {
    return new Promise((resolve, reject) => {
      if (this.#socket.readyState !== WebSocket.OPEN) throw new Error("The node cannot be reached.");
      const id = this.#nextId++;
      const settle = (error, result) => {
        clearTimeout(timer);
        this.#waiting.delete(id);
        error ? reject(error) : resolve(result);
      };
      const timer = setTimeout(() => settle(new Error("The node did not answer in time.")), patience);
      this.#waiting.set(id, settle);
      this.#socket.send(JSON.stringify({ jsonrpc: "2.0", id, method, params }));
    });
  }

  close(why = {}) {
    this.#socket.onmessage = null;
    this.#socket.close();
    for (const settle of this.#waiting.values()) settle(new Error("The connection to the node was lost."));
    this.#end(why);
  }
}

/** Events: `up`, `down`, `refused` with the reason, and each notification under its method's name. */
export class Link extends EventTarget {
  up = false;
  hello = null;
  #token;
  #channel;
  #type = "system";

  constructor(token) {
    super();
    this.#token = token;
    this.#stayConnected();
  }

  get isAdmin() {
    return this.can("x-admin.canAdminister");
  }

  can(flag) {
    const [group, name] = flag.split(".");
    return this.hello?.capabilities[group]?.[name] === true;
  }

  async call(method, params) {
    if (!this.up) throw new Error("The node cannot be reached just now.");
    return this.#channel.call(method, params);
  }

  /** All the items of a list that comes in pages. */
  async all(method, field, params = {}) {
    const items = [];
    let cursor;
    do {
      const page = await this.call(method, { ...params, limit: 1000, cursor });
      items.push(...page[field]);
      cursor = page.nextCursor ?? page.next_cursor;
    } while (cursor);
    return items;
  }

  on(name, listener, signal) {
    this.addEventListener(name, (event) => listener(event.detail), { signal });
  }

  /** Run now if the link is up, and again each time that it comes back. */
  whenUp(listener, signal) {
    this.on("up", listener, signal);
    if (this.up) listener();
  }

  close() {
    this.#token = null;
    this.#channel.close();
  }

  #emit(name, detail) {
    this.dispatchEvent(new CustomEvent(name, { detail }));
  }

  async #stayConnected() {
    for (let failures = 0; this.#token; failures++) {
      const channel = (this.#channel = new Channel((method, params) => this.#emit(method, params)));
      try {
        await channel.opened;
        this.hello = await this.#shakeHands(channel);
        failures = 0;
        const { code, reason } = await this.#serve(channel);
        if (code === CREDENTIAL_ENDED) return this.#emit("refused", reason);
      } catch (error) {
        channel.close();
        if (error.data?.authError) return this.#emit("refused", error.message);
      }
      if (this.#token) this.#emit("down", failures);
      const backoff = Math.min(100 * 2 ** failures, LONGEST_BACKOFF_MS);
      await sleep(backoff * (0.5 + Math.random() / 2));
    }
  }

  async #serve(channel) {
    // A page cannot see pings, so only a call shows that a link has died silently.
    const beat = () => channel.call("map/scopes/list", { limit: 1 }, HEARTBEAT_MS);
    const timer = setInterval(() => beat().catch((error) => error instanceof Refusal || channel.close()), HEARTBEAT_MS);
    this.up = true;
    this.#emit("up");
    const why = await channel.closed;
    this.up = false;
    clearInterval(timer);
    return why;
  }

  /** As a `system` participant if the token allows, since an operator expects to see everything. */
  async #shakeHands(channel) {
    const auth = { method: "bearer", credential: this.#token };
    const hello = { protocolVersion: 1, name: "console", auth, resumeToken: this.hello?.resumeToken };
    try {
      return await channel.call("map/connect", { ...hello, participantType: this.#type });
    } catch (error) {
      if (this.hello || this.#type === "client" || !(error instanceof Refusal) || error.data?.authError) throw error;
      const result = await channel.call("map/connect", { ...hello, participantType: "client" });
      this.#type = "client";
      return result;
    }
  }
}
