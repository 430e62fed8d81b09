// The event stream, and the trail of one correlation id. Filters are in the address, so a view can be shared.
import { fill, h } from "../dom.js";
import { Stream } from "../stream.js";
import { badge, empty, header, route } from "../widgets.js";

const FAMILIES = ["message_sent", "message_*", "agent_*", "scope_*", "council.*", "task.*", "mail.*", "federation*"];
const FIELDS = { type: "Type, as in agent_*", agent: "Agent", scope: "Scope", correlation: "Correlation id" };

export default function events(page) {
  const { world, signal } = page;
  const title = h("");
  const place = h("section.panel");
  const state = h("span");
  const pause = h("button", { onclick: () => stream.pause(!stream.paused) });
  let stream;
  let showing = new AbortController();
  signal.addEventListener("abort", () => showing.abort());

  function onPause(paused) {
    fill(state, badge(paused ? "paused" : "live"));
    fill(pause, paused ? "Resume" : "Pause");
  }

  function begin({ type, agent, scope, correlation }) {
    showing.abort();
    showing = new AbortController();
    const filter = {
      eventTypes: type?.split(/[\s,]+/).filter(Boolean),
      subtree: agent || undefined,
      scopes: scope ? [scope] : undefined,
      correlationIds: correlation ? [correlation] : undefined,
    };
    const narrowed = type || agent || scope || correlation;
    const ifEmpty = empty(
      "events",
      narrowed ? "No event matches" : "No events yet",
      h("p", "New ones appear here as they happen."),
    );
    stream = new Stream({ ...page, signal: showing.signal }, { filter, onPause, ifEmpty, trail: Boolean(correlation) });
    const about = correlation
      ? "Every message with this correlation id, oldest first."
      : "All that happens on the node, newest first.";
    fill(title, header(correlation ? "Trail" : "Events", about, state, pause));
    fill(place, stream.element);
    onPause(false);
  }

  let applied = route("events", page.query);
  const apply = (event) => {
    event.preventDefault();
    const query = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
    if (applied === route("events", query)) return;
    history.replaceState(null, "", (applied = route("events", query)));
    begin(query);
  };
  const agents = [...world.agents.values()].slice(0, 1000);
  const suggestions = {
    type: FAMILIES,
    agent: agents.map((a) => a.id),
    scope: [...new Set(agents.flatMap((a) => a.scopes))],
  };
  const fields = Object.entries(FIELDS).map(([name, label]) => [
    h("input", {
      type: "search",
      name,
      value: page.query[name],
      placeholder: label,
      "aria-label": label,
      list: `${name}s`,
      autocomplete: "off",
    }),
    h(
      "datalist",
      { id: `${name}s` },
      (suggestions[name] ?? []).map((value) => h("option", { value })),
    ),
  ]);
  const form = h("form.filters", { onsubmit: apply, onchange: apply }, fields, h("button", "Filter"));
  begin(page.query);
  return [title, form, place];
}
