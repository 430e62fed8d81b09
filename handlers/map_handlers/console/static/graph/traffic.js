// Messages as they move: a dot along an arc, and the arc fading behind it.
import { h } from "../dom.js";

const TRAVEL_MS = 900;
const FADE_MS = 6000;
const MOST_ROUTES = 100;
const CROWD = 40;
const DOT_SPACING_MS = 150;

export class Traffic {
  element = h("canvas.traffic");
  #routes = new Map();
  #locate;
  #view;
  #drawing = false;
  #still = matchMedia("(prefers-reduced-motion: reduce)");

  /** `locate(id)` gives the middles of an agent's cards, if it has any. `view` is the pan and zoom, which its owner changes. */
  constructor(locate, view) {
    this.#locate = locate;
    this.#view = view;
  }

  add(from, to) {
    const key = `${from}\n${to}`;
    const now = performance.now();
    const route = this.#routes.get(key) ?? { from, to, dots: [] };
    if (!this.#routes.has(key) && this.#routes.size >= MOST_ROUTES) {
      const [oldestKey, oldest] = this.#routes.entries().next().value;
      if (now - oldest.dots.at(-1) < TRAVEL_MS) return;
      this.#routes.delete(oldestKey);
    }
    if (now - route.dots.at(-1) < DOT_SPACING_MS) return;
    route.dots = [...route.dots.filter((start) => now - start < TRAVEL_MS), now];
    this.#routes.delete(key);
    this.#routes.set(key, route);
    if (!this.#drawing) requestAnimationFrame(() => this.#draw());
    this.#drawing = true;
  }

  #draw() {
    const canvas = this.element;
    const now = performance.now();
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) =>
      Math.round(side * devicePixelRatio),
    );
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const pen = canvas.getContext("2d");
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
    pen.strokeStyle = pen.fillStyle = getComputedStyle(canvas).color;
    pen.lineWidth = this.#routes.size > CROWD ? 1 : 1.5;
    for (const [key, route] of this.#routes) {
      if (now - route.dots.at(-1) > FADE_MS) this.#routes.delete(key);
      else this.#drawRoute(pen, route, now);
    }
    this.#drawing = this.#routes.size > 0 && canvas.isConnected;
    // A crowd of routes is drawn less often, and less still where drawing is slow.
    const rest = this.#routes.size > CROWD ? 30 + 4 * (performance.now() - now) : 0;
    if (this.#drawing) setTimeout(() => requestAnimationFrame(() => this.#draw()), rest);
  }

  #drawRoute(pen, { from, to, dots }, now) {
    const ends = nearest(this.#locate(from), this.#locate(to));
    const known = ends[0] ?? ends[1];
    if (!known || ends[0] === ends[1]) return;
    const { x, y, scale } = this.#view;
    // A client has no card, so its messages come from just outside the agent's.
    const [a, b] = ends
      .map((end) => end ?? { x: known.x + 50, y: known.y - 62 })
      .map((p) => ({ x: x + p.x * scale, y: y + p.y * scale }));
    // Each direction bends to its own side, so a question and its answer do not overlap.
    const bend = Math.min(0.5, (90 * scale) / Math.hypot(b.x - a.x, b.y - a.y));
    const c = { x: (a.x + b.x) / 2 - (b.y - a.y) * bend, y: (a.y + b.y) / 2 + (b.x - a.x) * bend };
    pen.globalAlpha = (this.#routes.size > CROWD ? 0.3 : 0.55) * (1 - (now - dots.at(-1)) / FADE_MS);
    pen.beginPath();
    pen.moveTo(a.x, a.y);
    pen.quadraticCurveTo(c.x, c.y, b.x, b.y);
    pen.stroke();
    if (this.#still.matches) return;
    for (const t of dots.map((start) => (now - start) / TRAVEL_MS).filter((t) => t < 1)) {
      const at = (axis) => (1 - t) ** 2 * a[axis] + 2 * t * (1 - t) * c[axis] + t ** 2 * b[axis];
      for (const [alpha, radius] of [
        [0.18, 8],
        [1, 3.5],
      ]) {
        pen.globalAlpha = alpha;
        pen.beginPath();
        pen.arc(at("x"), at("y"), radius * Math.min(1, Math.max(0.6, scale)), 0, 2 * Math.PI);
        pen.fill();
      }
    }
  }
}

/** Agents that share a scope talk within its box. */
function nearest(starts, ends) {
  if (!starts || !ends) return [starts?.[0], ends?.[0]];
  const length = ([a, b]) => Math.hypot(a.x - b.x, a.y - b.y);
  return starts
    .flatMap((a) => ends.map((b) => [a, b]))
    .reduce((best, pair) => (length(pair) < length(best) ? pair : best));
}
