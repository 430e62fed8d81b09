// Peer systems: each link, its queue, and what crosses it.
import { fill, h, sync } from "../dom.js";
import { count, number } from "../format.js";
import * as ui from "../widgets.js";

export default function peers(page) {
  const { link } = page;
  const list = h(".stack");
  const nothing = h("");

  /** The node works out what a peer sees with the very rules that it applies to that peer. */
  async function withShown(peer) {
    return { ...peer, sees: await link.call("x-admin/peers/shown", { peer: peer.systemId }) };
  }

  const { problem } = ui.poll(page, 1500, async () => {
    const found = link.isAdmin
      ? await Promise.all((await link.call("x-admin/peers/list")).peers.map(withShown))
      : (await link.call("x-federation/systems")).systems;
    sync(list, found, (peer) => peer.systemId, drawPeer);
    const help = h(
      "p",
      "Run ",
      ui.code("mapnode peer invite NAME"),
      " here, then ",
      ui.code("mapnode peer join INVITE"),
      " on the other node.",
    );
    fill(nothing, !found.length && h("section.panel", ui.empty("peers", "No peers", help)));
  });
  return [
    ui.header("Peers", "Other systems that this one is paired with. Each sees only what is exposed to it."),
    problem,
    list,
    nothing,
  ];
}

function drawPeer(peer) {
  const state = ui.badge(peer.connected ? "connected" : "disconnected");
  const head = h(
    ".panel-head",
    h(".row", h("h2", peer.name), state),
    peer.name !== peer.systemId && ui.code(peer.systemId),
  );
  if (!peer.sees)
    return h("section.panel", head, h("p.panel-body.muted", "Its queue and what it sees need an admin token."));
  const { agents, agentCount, scopes, scopeCount } = peer.sees;
  const sees = described(peer.exposure);
  const listed = (names, total, draw) =>
    total > 0 &&
    h(".row", names.map(draw), total > names.length && ui.muted(`and ${number(total - names.length)} more`));
  const link = {
    Queued: peer.queued ? ui.badge(count(peer.queued, "message"), "warn") : "Nothing",
    Endpoint: peer.endpoint ? ui.code(peer.endpoint) : !peer.via && "It dials this node",
    Through: peer.via,
    Key: peer.keyId && ui.code(peer.keyId),
  };
  const part = (title, content) => h("", h("h3", title), content);
  return h(
    "section.panel",
    head,
    h("p.problem", peer.problem),
    h(
      ".peer",
      part("Link", ui.facts(link)),
      part(
        "It sees of this system",
        ui.facts({
          ...sees,
          Agents: [sees.Agents, listed(agents, agentCount, ui.agentLink)],
          Scopes: [sees.Scopes, listed(scopes, scopeCount, ui.scopeChip)],
        }),
      ),
      part(
        "This system sees of it",
        peer.shows ? ui.facts(described(peer.shows)) : h("p.panel-body.muted", "It has not said yet."),
      ),
    ),
  );
}

function described({ agents, scopes, events, structure }) {
  const rule = ({ expose, tags } = {}) =>
    ({ all: "All that are public", gateway: "Only the gateway", tagged: `Those tagged ${tags?.join(" or ")}` })[
      expose
    ] ?? "None";
  return {
    Agents: rule(agents),
    Scopes: rule(scopes),
    Events: events?.expose?.length ? h(".row", events.expose.map(ui.code)) : "None",
    Hierarchy: structure ? "Shown" : "Hidden",
  };
}
