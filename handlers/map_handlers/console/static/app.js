// The frame around the pages: signing in, navigation, the theme and the state of the link.
import { fill, h } from "./dom.js";
import { number, preview } from "./format.js";
import { Link, sleep } from "./link.js";
import agent from "./pages/agent.js";
import agents from "./pages/agents.js";
import council from "./pages/council.js";
import councils from "./pages/councils.js";
import deadLetters from "./pages/dead-letters.js";
import events from "./pages/events.js";
import overview from "./pages/overview.js";
import peers from "./pages/peers.js";
import { forgetToken, redeem, signInPage, storedToken, takeTicket, whyUnreachable } from "./signin.js";
import { badge, empty, icon, iconButton, route, toast } from "./widgets.js";
import { World } from "./world.js";

const PAGES = new Map([
  ["", { title: "Overview", picture: "graph", make: overview }],
  ["agents", { title: "Agents", picture: "agents", make: agents, tally: (world) => world.agents.size }],
  ["agent", { title: "Agent", under: "agents", make: agent }],
  ["events", { title: "Events", picture: "events", make: events }],
  ["councils", { title: "Councils", picture: "councils", make: councils }],
  ["council", { title: "Council", under: "councils", make: council }],
  ["peers", { title: "Peers", picture: "peers", make: peers, tally: (world) => world.systems.length }],
  [
    "dead-letters",
    { title: "Dead letters", picture: "letters", make: deadLetters, tally: (w) => w.status?.deadLetters },
  ],
]);
const MISSING = { title: "Not found", make: () => empty("graph", "There is no such page") };
const SIGN_OUT_MS = 3000;
const THEME = "mapnode.theme";

const root = document.getElementById("app");
let signedIn = new AbortController();

async function start(problem) {
  signedIn.abort();
  const { signal } = (signedIn = new AbortController());
  const ticket = takeTicket();
  if (ticket) await redeem(ticket).catch((error) => (problem = error.message));
  if (signal.aborted) return;
  if (storedToken()) return run(new Link(storedToken()), signal);
  fill(root, signInPage(problem, start));
  root.querySelector("input").focus();
}

function signOut(problem) {
  forgetToken();
  start(problem);
}

/** Browsers keep session storage to restore a closed tab, so the node is asked to revoke the token too. */
async function leave(link) {
  forgetToken();
  await Promise.race([link.call("x-console/sign-out").catch(() => {}), sleep(SIGN_OUT_MS)]);
  start();
}

function run(link, signal) {
  const world = new World(link, signal);
  const main = h("main", { tabindex: -1 });
  const banner = h(".banner", { role: "alert" });
  const nav = navigation(world, signal);
  const skip = h("button.skip", { onclick: () => main.focus() }, "Skip to the page");
  fill(root, h(".shell", skip, sidebar(link, nav, signal), h(".content", banner, main)));

  let visit = new AbortController();
  function visitPage() {
    visit.abort();
    visit = new AbortController();
    const [, name, query] = /^#?\/?([^?]*)\??(.*)/.exec(location.hash);
    const page = PAGES.get(name) ?? MISSING;
    document.title = `${page.title} · mapnode`;
    for (const item of nav.children) item.ariaCurrent = item.dataset.page === (page.under ?? name) ? "page" : null;
    main.dataset.page = name;
    fill(main, page.make({ link, world, query: Object.fromEntries(new URLSearchParams(query)), signal: visit.signal }));
    main.scrollTop = 0;
  }

  // Pages depend on what the token allows, so the first is made once that is known.
  link.addEventListener("up", visitPage, { once: true, signal });
  addEventListener("hashchange", () => link.hello && (visitPage(), main.focus()), { signal });
  link.on("refused", signOut, signal);
  link.on("up", () => fill(banner), signal);
  link.on(
    "down",
    async (failures) => {
      const why = link.hello || failures < 2 ? "The node cannot be reached." : await whyUnreachable();
      if (failures && !link.up) fill(banner, `${why} Trying again…`);
    },
    signal,
  );
  link.on("map/message", ({ message }) => toast(`${message.from}: ${preview(message.payload, 160)}`, "busy"), signal);
  signal.addEventListener("abort", () => {
    visit.abort();
    link.close();
  });
}

function navigation(world, signal) {
  const items = [...PAGES]
    .filter(([, page]) => page.picture)
    .map(([name, { title, picture, tally }]) => {
      const amount = h("span.tally");
      if (tally) world.watch(() => fill(amount, tally(world) ? number(tally(world)) : null), signal);
      return h("a", { href: route(name), "data-page": name }, icon(picture), h("span", title), amount);
    });
  return h("nav", { "aria-label": "Pages" }, items);
}

function sidebar(link, nav, signal) {
  const system = h("small");
  const who = h("small.who");
  const state = h(".link-state", { role: "status" }, badge("connecting"));
  link.on("down", () => fill(state, badge("reconnecting")), signal);
  link.on(
    "up",
    () => {
      const { systemInfo, principal } = link.hello;
      const { role } = principal.claims;
      fill(state, badge("live"));
      fill(system, systemInfo.systemId).title = `mapnode ${systemInfo.version}`;
      fill(who, `Signed in as ${principal.id}`, principal.id !== role && ` (${role})`);
    },
    signal,
  );
  const brand = h(".brand", h("img", { src: "console/icon.svg", alt: "" }), h("", h("strong", "mapnode"), system));
  const buttons = [iconButton("theme", "Switch theme", switchTheme), iconButton("leave", "Sign out", () => leave(link))];
  return h("aside.sidebar", brand, nav, h("footer", who, h(".row", state, buttons)));
}

/** Switching back to the system's own theme follows the system again. */
function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem(THEME) ?? system) === "dark" ? "light" : "dark";
  next === system ? localStorage.removeItem(THEME) : localStorage.setItem(THEME, next);
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
}

addEventListener("hashchange", () => location.hash.startsWith("#ticket=") && start());
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, textarea")) return;
  event.preventDefault();
  search.focus();
});
applyTheme();
start();
