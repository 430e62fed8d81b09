// Every agent, as a table.
import { fill, h, sync } from "../dom.js";
import { count, number, shortened } from "../format.js";
import { agentLink, badge, cells, code, empty, header, muted, scopeChip, table } from "../widgets.js";
import { condition, matches } from "../world.js";

const STEP = 200;

export default function agents({ world, signal }) {
  const body = h("tbody");
  const list = table(["Agent", "State", "Role", "Parent", "Scopes", "Description"], body);
  const nothing = h("");
  const summary = h("span");
  const more = h("button", { hidden: true, onclick: () => draw((most += STEP)) }, "Show more");
  const label = "Filter by name, role, state or scope";
  const search = h("input.wide", { type: "search", placeholder: label, "aria-label": label, oninput: () => draw() });
  let most = STEP;

  function draw() {
    const all = [...world.agents.values()];
    const found = all.filter((agent) => matches(agent, search.value)).sort((a, b) => (a.id < b.id ? -1 : 1));
    sync(body, found.slice(0, most), (agent) => agent.id, row);
    fill(summary, `${count(all.length, "agent")}, ${number(all.filter((agent) => agent.online).length)} online`);
    list.hidden = !found.length;
    more.hidden = found.length <= most;
    const help = h(
      "p",
      "Connect one with the SDK, or give an MCP host the command ",
      code("mapnode mcp --name ada"),
      ".",
    );
    fill(
      nothing,
      !found.length && (all.length ? empty("agents", "No agent matches") : empty("agents", "No agents yet", help)),
    );
  }
  world.watch(draw, signal);
  return [header("Agents", summary, search), h("section.panel", list, nothing), h(".stream-foot", more)];
}

function row(agent) {
  return cells(
    [agentLink(agent.id), agent.name && agent.name !== agent.id && muted(` ${shortened(agent.name, 60)}`)],
    badge(condition(agent)),
    agent.role,
    agent.parent && agentLink(agent.parent),
    h(".row", agent.scopes.slice(0, 6).map(scopeChip), agent.scopes.length > 6 && muted(`+${agent.scopes.length - 6}`)),
    muted(shortened(agent.description ?? "", 100)),
  );
}
