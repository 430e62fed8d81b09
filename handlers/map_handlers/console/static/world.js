// The agents and peers as they are now. Events say which agents changed; the node says what they are.
import { Feed } from "./feed.js";
import { Refusal } from "./link.js";

const POLL_MS = 2000;
const MOST_SINGLE_READS = 20;

export class World extends EventTarget {
  agents = new Map();
  systems = [];
  status = null;
  loaded = false;
  #link;
  #stale = new Set();
  #allStale = false;
  #reading = false;

  constructor(link, signal) {
    super();
    this.#link = link;
    new Feed(link, {
      signal,
      filter: { eventTypes: ["agent_*", "scope_*"] },
      onStart: () => this.#note([{}]),
      onEvents: (events) => this.#note(events),
    });
    link.whenUp(() => this.#poll(), signal);
    const timer = setInterval(() => document.hidden || this.#poll(), POLL_MS);
    signal.addEventListener("abort", () => clearInterval(timer));
  }

  /** Call `listener` once the agents are known, and after each change. */
  watch(listener, signal) {
    this.addEventListener("change", listener, { signal });
    if (this.loaded) listener();
  }

  async #poll() {
    const link = this.#link;
    this.#read();
    const [status, federation] = await Promise.all([
      link.isAdmin ? link.call("x-admin/status").catch(() => null) : null,
      link.call("x-federation/systems").catch(() => null),
    ]);
    const before = JSON.stringify([this.status, this.systems]);
    this.status = status ?? this.status;
    this.systems = federation?.systems ?? this.systems;
    if (this.loaded && before !== JSON.stringify([this.status, this.systems])) this.dispatchEvent(new Event("change"));
  }

  #note(events) {
    for (const { data } of events) {
      if (data?.agentId) this.#stale.add(data.agentId);
      else this.#allStale = true;
    }
    this.#read();
  }

  async #read() {
    if (this.#reading || !(this.#allStale || this.#stale.size)) return;
    const ids = [...this.#stale];
    const all = this.#allStale || ids.length > MOST_SINGLE_READS;
    this.#reading = true;
    this.#allStale = false;
    this.#stale.clear();
    const began = performance.now();
    let rest = POLL_MS;
    try {
      if (all) this.agents = new Map((await this.#link.all("map/agents/list", "agents")).map((a) => [a.id, a]));
      else await Promise.all(ids.map((id) => this.#readOne(id)));
      this.loaded = true;
      this.dispatchEvent(new Event("change"));
      // However busy the agents are, following them takes a quarter of the page's time at most.
      rest = Math.min(POLL_MS, 3 * (performance.now() - began));
    } catch {
      this.#allStale = true;
    }
    setTimeout(() => {
      this.#reading = false;
      if (this.#link.up) this.#read();
    }, rest);
  }

  async #readOne(agentId) {
    try {
      this.agents.set(agentId, (await this.#link.call("map/agents/get", { agentId })).agent);
    } catch (error) {
      if (!(error instanceof Refusal) || error.data?.retryAfterMs) throw error;
      this.agents.delete(agentId);
    }
  }
}

/** The one word that says how an agent is. */
export function condition(agent) {
  return agent.online || ["stopped", "failed", "suspended"].includes(agent.state) ? agent.state : "offline";
}

/** For `map://SYSTEM/AGENT`, the system. */
export const systemOf = (id) => /^map:\/\/([^/]+)\//.exec(id)?.[1];

export function matches(agent, text) {
  const fields = [agent.id, agent.name, agent.role, condition(agent), ...agent.scopes];
  return fields.join("\n").toLowerCase().includes(text.trim().toLowerCase());
}
