// The picture of the system: cards that are links, on a surface that pans and zooms.
import { h, svg, sync } from "../dom.js";
import { hue, number } from "../format.js";
import { icon, iconButton, route, tone } from "../widgets.js";
import { condition, matches, systemOf } from "../world.js";
import { CARD, layOut } from "./layout.js";
import { Traffic } from "./traffic.js";

const MARGIN = 24;
const MOST_CARDS_TRIED = 5;
const READABLE_SCALE = 0.4;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Graph {
  by = "hierarchy";
  search = "";
  #world;
  #view = { x: 0, y: 0, scale: 1 };
  #movedByUser = false;
  #layout = { cards: [], width: 0, height: 0 };
  #middles = new Map();
  #boxes = h("");
  #edges = svg("path", {});
  #below = h(".layer", this.#boxes, svg("svg", { class: "edges", "aria-hidden": "true" }, this.#edges));
  #cards = h(".layer");
  #traffic = new Traffic((id) => this.#middles.get(id), this.#view);

  constructor(world, signal) {
    this.#world = world;
    const zoom = h(
      ".zoom",
      iconButton("plus", "Zoom in", () => this.#zoom(1.4)),
      iconButton("minus", "Zoom out", () => this.#zoom(1 / 1.4)),
      iconButton("fit", "Fit all", () => this.fit()),
    );
    const label = "Graph of the agents. Arrow keys move between them; plus, minus and 0 zoom.";
    this.element = h(
      ".graph",
      { role: "group", "aria-label": label },
      this.#below,
      this.#traffic.element,
      this.#cards,
      zoom,
    );
    this.#listen();
    const resizes = new ResizeObserver(() => this.draw());
    resizes.observe(this.element);
    signal.addEventListener("abort", () => resizes.disconnect());
    world.watch(() => this.draw(), signal);
  }

  /** Show a message on its way. An agent of a peer is shown by that peer's gateway. */
  pulse(from, to) {
    this.#traffic.add(...[from, to].map((id) => (systemOf(id) ? this.#gateway(systemOf(id)) : id)));
  }

  draw() {
    const { clientWidth, clientHeight } = this.element;
    if (!clientWidth || !clientHeight) return;
    const { agents, systems } = this.#world;
    const aspect = Math.max(0.5, Math.round((4 * clientWidth) / clientHeight) / 4);
    const { cards, boxes, edges } = (this.#layout = layOut([...agents.values()], systems, this.by, aspect));
    this.#middles.clear();
    for (const { member, x, y } of cards) {
      const others = this.#middles.get(member.id)?.slice(0, MOST_CARDS_TRIED) ?? [];
      this.#middles.set(member.id, [...others, { x: x + CARD.width / 2, y: y + CARD.height / 2 }]);
    }
    this.#edges.setAttribute("d", edges);
    sync(this.#boxes, boxes, (box) => box.key, drawBox);
    sync(
      this.#cards,
      cards.map((card) => this.#face(card)),
      (face) => face.key,
      drawCard,
    );
    cards.forEach(({ x, y }, index) => (this.#cards.children[index].style.translate = `${x}px ${y}px`));
    if (cards.length && !this.#cards.querySelector("[tabindex='0']")) this.#cards.firstChild.tabIndex = 0;
    if (!this.#movedByUser) this.fit();
  }

  fit() {
    const { clientWidth, clientHeight } = this.element;
    const { width, height } = this.#layout;
    const scale = Math.min(1.15, (clientWidth - 2 * MARGIN) / width, (clientHeight - 2 * MARGIN) / height);
    this.#move({ x: (clientWidth - width * scale) / 2, y: (clientHeight - height * scale) / 2, scale });
    this.#movedByUser = false;
  }

  #gateway(name) {
    return `map://${this.#world.systems.find((system) => system.name === name)?.systemId ?? name}`;
  }

  #face({ key, member }) {
    if (member.system) {
      const { name, connected } = member.system;
      return { key, name, role: "peer", state: connected ? "connected" : "disconnected", scopes: [], isPeer: true };
    }
    const { id, name, role, scopes } = member;
    return { key, id, name: name ?? id, role, scopes, state: condition(member), dim: !matches(member, this.search) };
  }

  #move(change) {
    const { x, y, scale } = Object.assign(this.#view, change);
    this.#movedByUser = true;
    this.element.classList.toggle("far", scale < READABLE_SCALE);
    for (const layer of [this.#below, this.#cards]) layer.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

  #zoom(factor, aroundX = this.element.clientWidth / 2, aroundY = this.element.clientHeight / 2) {
    const { x, y, scale } = this.#view;
    const ratio = Math.min(2.5, Math.max(Math.min(scale, 0.03), scale * factor)) / scale;
    this.#move({ x: aroundX - (aroundX - x) * ratio, y: aroundY - (aroundY - y) * ratio, scale: scale * ratio });
  }

  #listen() {
    const { element } = this;
    element.addEventListener(
      "wheel",
      (event) => {
        event.preventDefault();
        const { left, top } = element.getBoundingClientRect();
        this.#zoom(Math.exp(-event.deltaY * (event.ctrlKey ? 0.01 : 0.002)), event.clientX - left, event.clientY - top);
      },
      { passive: false },
    );
    element.addEventListener("pointerdown", (down) => {
      if (down.button !== 0) return;
      const { x, y } = this.#view;
      const dragging = new AbortController();
      addEventListener(
        "pointermove",
        (move) => {
          const [dx, dy] = [move.clientX - down.clientX, move.clientY - down.clientY];
          if (Math.hypot(dx, dy) < 4 && !element.hasPointerCapture(down.pointerId)) return;
          element.setPointerCapture(down.pointerId); // Which also keeps the drag from ending as a click on a card.
          this.#move({ x: x + dx, y: y + dy });
        },
        { signal: dragging.signal },
      );
      for (const end of ["pointerup", "pointercancel"])
        addEventListener(end, () => dragging.abort(), { signal: dragging.signal });
    });
    element.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.key in ARROWS) this.#step(...ARROWS[event.key]);
      else if (event.key === "+" || event.key === "=") this.#zoom(1.4);
      else if (event.key === "-") this.#zoom(1 / 1.4);
      else if (event.key === "0") this.fit();
      else return;
      event.preventDefault();
    });
    this.#cards.addEventListener("focusin", ({ target }) => {
      for (const other of this.#cards.querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
      target.tabIndex = 0;
      if (target.matches(":focus-visible")) this.#reveal(this.#cardOf(target));
    });
  }

  #cardOf(element) {
    return this.#layout.cards[[...this.#cards.children].indexOf(element)];
  }

  /** Focus the nearest card in a direction. */
  #step(dx, dy) {
    const from = this.#cardOf(document.activeElement);
    if (!from) return;
    const costs = this.#layout.cards.map(({ x, y }) => {
      const along = (x - from.x) * dx + (y - from.y) * dy;
      return along > 1 ? along + 2 * Math.abs((x - from.x) * dy + (y - from.y) * dx) : Infinity;
    });
    const least = costs.reduce((a, b) => Math.min(a, b));
    if (least < Infinity) this.#cards.children[costs.indexOf(least)].focus({ preventScroll: true });
  }

  #reveal(card) {
    const { clientWidth, clientHeight } = this.element;
    const { x, y, scale: now } = this.#view;
    const [left, top] = [x + card.x * now, y + card.y * now];
    const inSight =
      left > 0 && top > 0 && left + CARD.width * now < clientWidth && top + CARD.height * now < clientHeight;
    if (inSight && now >= READABLE_SCALE) return;
    const scale = Math.max(now, 0.8);
    this.#move({ x: clientWidth / 2 - (card.x + CARD.width / 2) * scale, y: clientHeight / 2 - card.y * scale, scale });
  }
}

function drawBox({ label, count, scope, kind, x, y, width, height }) {
  const style = {
    translate: `${x}px ${y}px`,
    width: `${width}px`,
    height: `${height}px`,
    "--hue": scope ? hue(scope) : "",
  };
  return h(".box", { style, "data-kind": scope ? "scope" : kind }, h("span", label), h("small", number(count)));
}

function drawCard({ id, name, role, state, scopes, isPeer, dim }) {
  const about = [id ?? name, role, state, scopes.length && `in ${scopes.join(", ")}`].filter(Boolean).join(" · ");
  return h(
    dim ? "a.card.dim" : "a.card",
    {
      href: isPeer ? route("peers") : route("agent", { id }),
      title: about,
      tabindex: -1,
      draggable: "false",
      "data-tone": tone(state),
      "data-state": state,
    },
    h("strong", isPeer && icon("peers"), name),
    h("small", role ? `${role} · ${state}` : state),
    h(
      "span.marks",
      scopes.slice(0, 4).map((scope) => h("i", { style: { "--hue": hue(scope) } })),
    ),
  );
}
