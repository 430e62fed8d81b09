// Where each card goes. The same agents always give the same picture, so nothing drifts while it is being read.

export const CARD = { width: 164, height: 52 };
const GAP = { x: 22, y: 44 };
const TEAM_GAP = { x: 110, y: 90 };
const PADDING = { side: 22, top: 44, bottom: 22 };
const BOX_GAP = { x: 28, y: 28 };
const order = new Intl.Collator("en", { numeric: true });

/** Gives `cards`, the `boxes` around them, `edges` as an SVG path, and the size of it all. */
export function layOut(agents, systems, by, aspect) {
  const isGateway = ({ id }) => id === "gateway" && systems.length > 0;
  const sorted = agents.filter((agent) => !isGateway(agent)).sort((a, b) => order.compare(a.id, b.id));
  const groups = by === "scope" ? byScope(sorted) : byHierarchy(sorted);
  if (systems.length) {
    const peers = systems.map((system) => ({ id: `map://${system.systemId}`, system }));
    groups.push({ key: "peers", label: "Federation", kind: "peers", members: [...peers, ...agents.filter(isGateway)] });
  }
  const boxes = groups.map((group) => frame(group, aspect));
  const whole = pack(boxes, BOX_GAP, aspect);
  const cards = [];
  let edges = "";
  for (const box of boxes) {
    for (const tree of box.trees) {
      const origin = tree.parent ?? { x: box.x + PADDING.side, y: box.y + PADDING.top };
      tree.x += origin.x + (tree.parent ? origin.indent : 0);
      tree.y += origin.y + (tree.parent ? CARD.height + GAP.y : 0);
      const middle = tree.x + tree.width / 2;
      cards.push({ key: `${box.key}\n${tree.member.id}`, member: tree.member, x: middle - CARD.width / 2, y: tree.y });
      if (tree.parent)
        edges += `M${origin.x + origin.width / 2} ${origin.y + CARD.height}V${tree.y - GAP.y / 2}H${middle}V${tree.y}`;
    }
  }
  return { ...whole, cards, edges, boxes: boxes.map(({ trees, members, ...box }) => box) };
}

function byHierarchy(agents) {
  const trees = forest(agents);
  const groups = new Map();
  for (const tree of trees) {
    tree.root = tree.parent?.root ?? tree;
    const key = tree.root.children.length ? `tree ${tree.root.member.id}` : "alone";
    if (!groups.has(key))
      groups.set(key, { key, label: key === "alone" ? "Independent" : `Team of ${tree.member.id}`, members: [] });
    groups.get(key).members.push(tree.member);
  }
  return [...groups.values()].sort((a, b) => (a.key === "alone") - (b.key === "alone"));
}

/** An agent has a card in each of its scopes. */
function byScope(agents) {
  const groups = new Map();
  for (const agent of agents) {
    for (const scope of agent.scopes.length ? agent.scopes : [""]) {
      if (!groups.has(scope))
        groups.set(scope, { key: `scope ${scope}`, label: scope || "In no scope", scope, members: [] });
      groups.get(scope).members.push(agent);
    }
  }
  return [...groups.values()].sort((a, b) => !a.scope - !b.scope || order.compare(a.scope, b.scope));
}

/** Parents come before their children. There is no recursion, since a hierarchy may be thousands deep. */
function forest(members) {
  const byId = new Map(members.map((member) => [member.id, { member, children: [] }]));
  const trees = [];
  for (const tree of byId.values()) {
    tree.parent = byId.get(tree.member.parent);
    (tree.parent?.children ?? trees).push(tree);
  }
  for (const tree of trees) for (const child of tree.children) trees.push(child);
  return trees;
}

function frame(group, aspect) {
  const trees = forest(group.members);
  for (const tree of trees.toReversed()) {
    const gap = tree.children.some((child) => child.children.length) ? TEAM_GAP : GAP;
    const below = pack(tree.children, gap, aspect, 4);
    tree.width = Math.max(CARD.width, below.width);
    tree.height = CARD.height + (tree.children.length ? GAP.y + below.height : 0);
    tree.indent = (tree.width - below.width) / 2;
  }
  const roots = trees.filter((tree) => !tree.parent).sort((a, b) => b.height - a.height);
  const inner = pack(roots, { x: GAP.x, y: GAP.x }, aspect, 2);
  const size = { width: inner.width + 2 * PADDING.side, height: inner.height + PADDING.top + PADDING.bottom };
  return { ...group, ...size, trees, count: group.members.length };
}

/** Set `x` and `y` on blocks, in centred rows, so that the whole comes near to the wanted shape. */
function pack(blocks, gap, aspect, leastAcross = 1) {
  if (!blocks.length) return { width: 0, height: 0 };
  const area = blocks.reduce((sum, block) => sum + (block.width + gap.x) * (block.height + gap.y), 0);
  const fits = ({ width, height }) => Math.max(width / aspect, height);
  const tries = [0.8, 0.9, 1, 1.1, 1.2, 1.35, 1.5, 1.9].map((slack) =>
    inRows(blocks, gap, Math.max(slack * Math.sqrt(area * aspect), leastAcross * (CARD.width + gap.x))),
  );
  const { rows, width, height } = tries.reduce((best, next) => (fits(next) < fits(best) ? next : best));
  for (const row of rows) {
    let x = (width - row.width) / 2;
    for (const block of row.blocks) {
      Object.assign(block, { x, y: row.y });
      x += block.width + gap.x;
    }
  }
  return { width, height };
}

function inRows(blocks, gap, widest) {
  const rows = [];
  let row;
  let width = 0;
  for (const block of blocks) {
    if (!row || row.width + gap.x + block.width > widest) {
      rows.push((row = { blocks: [], width: -gap.x, height: 0, y: row ? row.y + row.height + gap.y : 0 }));
    }
    row.blocks.push(block);
    row.width += gap.x + block.width;
    row.height = Math.max(row.height, block.height);
    width = Math.max(width, row.width);
  }
  return { rows, width, height: row.y + row.height };
}
