// Events: live ones at a pace that a page can keep, and past ones read backwards.
import { Refusal, sleep } from "./link.js";

const TICK_MS = 200;
const LONGEST_TICK_MS = 1000;
const FRAME_MS = 20;
const LARGE_BATCH = 100;
const PATIENCE_MS = 1200;
const SEARCH_MS = 2500;

/** An event's id is a ULID, which begins with its time. */
const timeOf = (id) =>
  [...id.slice(0, 10)].reduce((ms, c) => ms * 32 + "0123456789ABCDEFGHJKMNPQRSTVWXYZ".indexOf(c), 0);

/**
 * A subscription that outlives reconnects. `onEvents` gets a batch a few times a second, and whether it is late. If the log outruns the
 * page, the feed skips to the present rather than fall ever further behind. `onStart(time, skipped)` is called
 * whenever it begins at the present.
 */
export class Feed {
  #link;
  #options;
  #id = null;
  #cursor = null;
  #batch = [];
  #sequence = 0;
  #leastDelay = Infinity;
  #behindSince = null;
  #paused = false;
  #attempt = 0;

  constructor(link, options) {
    const { signal } = options;
    this.#link = link;
    this.#options = options;
    link.on("map/event", (delivery) => this.#accept(delivery), signal);
    link.on("down", () => (this.#id = null), signal);
    link.whenUp(() => this.#paused || this.#subscribe(this.#cursor), signal);
    signal.addEventListener("abort", () => this.#unsubscribe());
    this.#pace(signal);
  }

  /** Nothing is lost meanwhile: the feed goes on from the last event that it handed over. */
  pause(paused) {
    if (paused === this.#paused) return;
    this.#paused = paused;
    paused ? this.#unsubscribe() : this.#subscribe(this.#cursor);
  }

  async #subscribe(replayFrom) {
    this.#unsubscribe();
    const attempt = this.#attempt;
    const { filter, onStart, onError } = this.#options;
    try {
      const { subscriptionId, cursor } = await this.#link.call("map/subscribe", { filter, replayFrom });
      if (attempt !== this.#attempt) return this.#tell("map/unsubscribe", { subscriptionId });
      this.#id = subscriptionId;
      this.#sequence = 0;
      this.#behindSince = null;
      this.#acknowledge();
      if (replayFrom) return;
      const skipped = this.#cursor !== null;
      this.#cursor = cursor;
      onStart?.(timeOf(cursor), skipped);
    } catch (error) {
      if (!(error instanceof Refusal) || attempt !== this.#attempt) return;
      const wait = error.data?.retryAfterMs;
      if (wait) setTimeout(() => attempt === this.#attempt && this.#subscribe(replayFrom), wait + TICK_MS);
      else if (replayFrom) this.#subscribe(null);
      else onError?.(error);
    }
  }

  #unsubscribe() {
    if (this.#id) this.#tell("map/unsubscribe", { subscriptionId: this.#id });
    this.#id = null;
    this.#batch = [];
    this.#attempt++;
  }

  #accept({ subscriptionId, sequenceNumber, event }) {
    if (subscriptionId !== this.#id) return;
    this.#sequence = sequenceNumber;
    this.#batch.push(event);
  }

  /** The node sends only 1,000 events past an acknowledgement, so waiting here slows it to what the page can draw. */
  async #pace(signal) {
    for (let rest = TICK_MS; !signal.aborted;) {
      await sleep(rest);
      const began = performance.now();
      try {
        this.#handOver();
      } catch (error) {
        reportError(error);
      }
      await sleep(FRAME_MS);
      const cost = performance.now() - began - FRAME_MS;
      rest = Math.min(LONGEST_TICK_MS, Math.max(TICK_MS, 4 * cost));
    }
  }

  #handOver() {
    const batch = this.#batch;
    if (!batch.length) return;
    this.#batch = [];
    this.#cursor = batch.findLast((event) => event.type !== "subscription.overflow")?.id ?? this.#cursor;
    const now = Date.now();
    const delay = now - batch.at(-1).timestamp;
    // The two clocks may differ, so a delay counts from the least that has been seen.
    this.#leastDelay = Math.min(this.#leastDelay, delay);
    const behind = batch.length >= LARGE_BATCH && delay - this.#leastDelay > PATIENCE_MS;
    this.#behindSince = behind ? (this.#behindSince ?? now) : null;
    if (behind && now - this.#behindSince > PATIENCE_MS) this.#subscribe(null);
    else this.#acknowledge();
    this.#options.onEvents(batch, behind);
  }

  #acknowledge() {
    this.#tell("map/subscribe.ack", { subscriptionId: this.#id, upToSequence: this.#sequence });
  }

  /** If the link has gone, so has the subscription. */
  #tell(method, params) {
    this.#link.call(method, params).catch(() => {});
  }
}

/**
 * Some of the events up to the time `until`, oldest first, and the time up to which others may remain (0 if none do).
 * MAP replays only forwards, so this widens a window of time while it is sparse and narrows it when it overflows.
 */
export async function earlier(link, filter, until, wanted, signal) {
  const deadline = performance.now() + SEARCH_MS;
  let events = [];
  let span = 50;
  let floor = 1;
  while (until >= floor && events.length < wanted && performance.now() < deadline && !signal.aborted) {
    const from = Math.max(floor, until - span + 1);
    const query = { filter, fromTimestamp: from, toTimestamp: until, limit: 1000 };
    let page;
    try {
      page = await link.call("map/replay", query);
    } catch (error) {
      if (!(error.data?.after >= floor)) throw error;
      floor = error.data.after + 1;
      continue;
    }
    if (page.hasMore && from < until) {
      span = Math.ceil((until - from) / 6);
      continue;
    }
    const found = page.events;
    while (page.hasMore && !signal.aborted) {
      // One millisecond can hold more than a page.
      page = await link.call("map/replay", { ...query, fromTimestamp: undefined, afterEventId: found.at(-1).eventId });
      found.push(...page.events);
    }
    events = [...found.map(({ event }) => event), ...events];
    until = from - 1;
    span *= 8;
  }
  return { events, until: until >= floor ? until : 0 };
}
