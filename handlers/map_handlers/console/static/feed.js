// Events: live ones at a pace that a page can keep, and past ones read backwards.
import { Refusal } from "./link.js";

const TICK_MS = 200;
// The node sends this many past the last acknowledgement, and keeps the rest in its log.
const WINDOW = 1000;
const FULL_TICKS_BEFORE_SKIPPING = 8;
const SEARCH_MS = 2500;

/** An event's id is a ULID, which begins with its time. */
const timeOf = (id) =>
  [...id.slice(0, 10)].reduce((ms, c) => ms * 32 + "0123456789ABCDEFGHJKMNPQRSTVWXYZ".indexOf(c), 0);

/**
 * A subscription that outlives reconnects. `onEvents` gets a batch a few times a second. If the log outruns the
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
  #fullTicks = 0;
  #paused = false;
  #attempt = 0;

  constructor(link, options) {
    const { signal } = options;
    this.#link = link;
    this.#options = options;
    link.on("map/event", (delivery) => this.#accept(delivery), signal);
    link.on("down", () => (this.#id = null), signal);
    link.whenUp(() => this.#paused || this.#subscribe(this.#cursor), signal);
    const timer = setInterval(() => this.#tick(), TICK_MS);
    signal.addEventListener("abort", () => {
      clearInterval(timer);
      this.#unsubscribe();
    });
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
      this.#sequence = this.#fullTicks = 0;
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

  #tick() {
    const batch = this.#batch;
    this.#fullTicks = batch.length >= WINDOW / 4 ? this.#fullTicks + 1 : batch.length ? 0 : this.#fullTicks;
    if (!batch.length) return;
    this.#batch = [];
    this.#cursor = batch.findLast((event) => event.type !== "subscription.overflow")?.id ?? this.#cursor;
    this.#options.onEvents(batch);
    if (this.#fullTicks >= FULL_TICKS_BEFORE_SKIPPING && batch.length >= WINDOW) this.#subscribe(null);
    else this.#acknowledge();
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
  let span = 1000;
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
    events = [...page.events.map(({ event }) => event), ...events];
    until = from - 1;
    span *= 8;
  }
  return { events, until: until >= floor ? until : 0 };
}
