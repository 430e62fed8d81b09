// The councils, newest first, with how full each is.
import { fill, h, sync } from "../dom.js";
import { moment, preview } from "../format.js";
import * as ui from "../widgets.js";

const MOST_SHOWN = 120;
const OPEN = ["forming", "active", "degraded"];
const CLOSED = ["completed", "expired", "cancelled"];
const FIRST_COUNCIL = `await agent.councils.create("Launch", core_roles=["lead", "reviewer"])`;

export default function councils(page) {
  const closed = page.query.show === "closed";
  const grid = h(".tiles");
  const nothing = h("");
  const { problem } = ui.poll(page, closed ? 10_000 : 1500, async () => {
    const all = await page.link.all("x-council/list", "councils", { status: closed ? CLOSED : OPEN });
    sync(grid, all.slice(-MOST_SHOWN).reverse(), (council) => council.council_id, tile);
    const help = [
      h("p", "A council is a set of roles that agents claim, to work and vote on a project."),
      h("pre", FIRST_COUNCIL),
    ];
    const none = closed
      ? ui.empty("councils", "No council has closed")
      : ui.empty("councils", "No open councils", help);
    const cut = all.length > MOST_SHOWN && h(".stream-foot", ui.muted(`The newest ${MOST_SHOWN} of ${all.length}.`));
    fill(nothing, all.length ? cut : h("section.panel", none));
  });
  const choice = (label, show) =>
    h("a", { href: ui.route("councils", { show }), "aria-current": String(closed === Boolean(show)) }, label);
  const choices = h(".segments", choice("Open", ""), choice("Closed", "closed"));
  return [ui.header("Councils", "Their seats, votes and artifacts.", choices), problem, grid, nothing];
}

export const seatsOf = (council) => [...council.core_roles, ...council.optional_roles];

function tile(council) {
  const seats = seatsOf(council);
  const taken = seats.filter((seat) => seat.agent_id);
  return h(
    "a.panel.tile",
    { href: ui.route("council", { id: council.council_id }) },
    h(".between", h("h2", council.project_name), ui.badge(council.status)),
    h("p.muted", preview(council.project_brief ?? "", 140)),
    h(
      ".meter.seats",
      seats.map((seat) => h("i", { "data-tone": seat.agent_id ? "good" : null, title: seat.role_name })),
    ),
    h(".between", h("small", `${taken.length} of ${seats.length} seats taken`), h("small", moment(council.created_at))),
  );
}
