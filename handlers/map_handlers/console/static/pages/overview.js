// The live graph, with the system's vital figures and its latest events.
import { h, show } from "../dom.js";
import { number } from "../format.js";
import { Graph } from "../graph/graph.js";
import { Stream } from "../stream.js";
import { code, empty, header, muted, route, scopeChip } from "../widgets.js";

const RATE_SECONDS = 5;
const MOST_RECIPIENTS_DRAWN = 60;
const MOST_EVENTS_DRAWN = 120;
const MOST_SCOPES_LISTED = 8;
const FIRST_AGENT = `from map_sdk import connect

with connect(name="ada", role="reviewer") as agent:
    for message in agent:
        message.reply("looks good")`;

export default function overview(page) {
  const { link, world, query, signal } = page;
  const graph = new Graph(world, signal);
  const rate = new Rate();
  const stream = new Stream(page, {
    keep: 25,
    shows: ({ type }) => type !== "message_delivered" && !type.startsWith("participant_"),
    ifEmpty: muted("Events appear here as they happen."),
    onGap: () => rate.noteGap(),
    onEvents(events, behind) {
      if (behind) rate.noteGap();
      rate.add(events.filter(({ type }) => type === "message_sent"));
      for (const event of events.slice(-MOST_EVENTS_DRAWN))
        for (const to of recipients(event)) graph.pulse(event.data.from, to);
    },
  });

  const figures = h("");
  const welcome = h(".welcome");
  const legend = h(".legend");
  function update() {
    if (!world.loaded) return;
    const agents = [...world.agents.values()];
    const { status, systems } = world;
    const values = [
      ["Agents online", number(agents.filter((agent) => agent.online).length), `of ${number(agents.length)}`],
      ["Messages", rate.text(), "a second"],
      status && ["Waiting", number(status.waitingMessages), "in mailboxes"],
      status && ["Dead letters", number(status.deadLetters), ""],
      systems.length && ["Peers linked", number(systems.filter((s) => s.connected).length), `of ${systems.length}`],
    ];
    show(figures, [values.filter(Boolean), status?.problem], drawFigures);
    show(welcome, agents.length + systems.length === 0, (isEmpty) => (isEmpty ? firstSteps() : h("")));
    const scopes = [...new Set(agents.flatMap((agent) => agent.scopes))].sort().slice(0, MOST_SCOPES_LISTED);
    show(legend, scopes, () => h(".row", scopes.length > 0 && h("small", "Scopes"), scopes.map(scopeChip)));
  }
  world.watch(update, signal);
  const timer = setInterval(() => link.up && update(), 1000);
  signal.addEventListener("abort", () => clearInterval(timer));

  const oninput = ({ target }) => {
    graph.search = target.value;
    graph.draw();
  };
  const search = h("input", { type: "search", placeholder: "Find agents", "aria-label": "Find agents", oninput });
  const activity = h(".panel-head", h("h2", "Activity"), h("a", { href: route("events") }, "All events"));
  return [
    header("Overview", null),
    figures,
    h(
      ".overview",
      h(
        "section.panel.stage",
        h(".panel-head", grouping(graph, query), search),
        h(".surface", graph.element, welcome),
        legend,
      ),
      h("section.panel.activity", activity, stream.element),
    ),
  ];
}

/** A message for a peer is delivered there, so here only its sending shows where it goes. */
function recipients({ type, data }) {
  if (type === "message_delivered") return data.deliveredTo.slice(0, MOST_RECIPIENTS_DRAWN);
  if (type !== "message_sent") return [];
  const { to } = data;
  const named = [to?.system, to?.gateway].filter((name) => typeof name === "string").map((name) => `map://${name}/`);
  return [...named, to, to?.agent].filter((id) => typeof id === "string" && id.startsWith("map://"));
}

function grouping(graph, query) {
  graph.by = query.by === "scope" ? "scope" : "hierarchy";
  const choices = Object.entries({ hierarchy: "By hierarchy", scope: "By scope" }).map(([by, label]) => {
    const onclick = ({ target }) => {
      for (const choice of choices) choice.ariaPressed = String(choice === target);
      history.replaceState(null, "", route("", { by }));
      graph.by = by;
      graph.draw();
      graph.fit();
    };
    return h("button", { "aria-pressed": String(by === graph.by), onclick }, label);
  });
  return h(".segments", choices);
}

function drawFigures([values, problem]) {
  const figure = ([name, value, unit]) => h(".panel.figure", h("small", name), h("", h("strong", value), muted(unit)));
  return h(
    "",
    h("p.problem", problem && `The node cannot write to its database: ${problem}`),
    h(".figures", values.map(figure)),
  );
}

function firstSteps() {
  return empty(
    "graph",
    "No agents yet",
    h("p", "Run this, and one appears here."),
    h("pre", FIRST_AGENT),
    h("p", "Or give an MCP host the command ", code("mapnode mcp --name ada"), "."),
  );
}

/** Messages a second, over the last few. When the feed is behind, it is a lower bound. */
class Rate {
  #batches = [];
  #began = performance.now();
  #gapAt = -Infinity;

  add(messages) {
    this.#batches = [...this.#recent(), { at: performance.now(), count: messages.length }];
  }

  noteGap() {
    this.#gapAt = performance.now();
  }

  text() {
    const now = performance.now();
    const seconds = Math.min(RATE_SECONDS, Math.max(1, (now - this.#began) / 1000));
    const rate = this.#recent().reduce((sum, { count }) => sum + count, 0) / seconds;
    return `${rate && rate < 10 ? rate.toFixed(1) : number(Math.round(rate))}${now - this.#gapAt < RATE_SECONDS * 1000 ? "+" : ""}`;
  }

  #recent() {
    return this.#batches.filter(({ at }) => performance.now() - at < RATE_SECONDS * 1000);
  }
}
