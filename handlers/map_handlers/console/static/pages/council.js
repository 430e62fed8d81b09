// One council: its seats, its votes and its artifacts.
import { fill, h, show, sync } from "../dom.js";
import { moment, preview, size } from "../format.js";
import * as ui from "../widgets.js";
import { seatsOf } from "./councils.js";

const HIDDEN = "(hidden)";
const CHOICES = { yes: "good", no: "bad", abstain: "quiet" };

export default function council(page) {
  const { link } = page;
  const council_id = page.query.id ?? "";
  const head = h("");
  const about = h("");
  const seats = h("tbody");
  const votes = h("ul.items", { "data-empty": "Nothing has been put to the vote." });
  const artifacts = h("ul.items", { "data-empty": "Nothing has been submitted." });
  const columns = h(
    ".columns",
    { hidden: true },
    h(".stack", ui.panel("Seats", ui.table(["Role", "Holder", "Confidence", "Since"], seats)), about),
    h(".stack", ui.panel("Votes", votes), ui.panel("Artifacts", artifacts)),
  );
  const { problem } = ui.poll(page, 1500, async () => {
    const found = await link.call("x-council/get", { council_id });
    columns.hidden = false;
    show(head, found.status, () =>
      ui.header([h("span", found.project_name), ui.badge(found.status)], preview(found.project_brief ?? "", 2000)),
    );
    show(about, found, drawAbout);
    sync(seats, seatsOf(found), (seat) => seat.role_name, drawSeat);
    const [proposals, submitted] = await Promise.all([
      link.all("x-council/proposals/list", "proposals", { council_id }),
      link.all("x-council/artifacts/list", "artifacts", { council_id }),
    ]);
    sync(votes, proposals.reverse(), (proposal) => proposal.proposal_id, drawVote);
    sync(
      artifacts,
      submitted,
      (artifact) => artifact.ucxl_address,
      (artifact) => drawArtifact(link, artifact),
    );
  });
  return [h("a.back", { href: ui.route("councils") }, "Councils"), head, problem, columns];
}

const who = (id) => (id === HIDDEN ? ui.muted(id) : ui.agentLink(id));

function drawAbout(council) {
  return ui.panel(
    "About",
    ui.facts({
      "Convened by": who(council.created_by),
      Formed: moment(council.created_at),
      "Must fill by": council.status === "forming" && moment(council.formation_deadline),
      "Bids close": council.bidding_until && moment(council.bidding_until),
      Closed: council.closed_at && [moment(council.closed_at), council.close_reason && `: ${council.close_reason}`],
      Repository: council.repository,
      Scope: ui.scopeChip(council.scope_id),
      Address: ui.code(council.ucxl_address),
    }),
  );
}

function drawSeat({ role_name, required, agent_id, assigned_at, claim }) {
  return ui.cells(
    [role_name, !required && ui.muted(" optional")],
    agent_id ? who(agent_id) : ui.badge("vacant", required ? "warn" : "quiet"),
    claim?.confidence != null && h("span", { title: claim.reasoning }, `${Math.round(claim.confidence * 100)}%`),
    assigned_at && h("time", moment(assigned_at)),
  );
}

function drawVote({ title, description, status, tally, ballots, electorate, proposed_by, deadline, closed_at }) {
  const uncast = Math.max(0, electorate.length - ballots.length);
  const part = (count, tone) => count > 0 && h("i", { "data-tone": tone, style: { flex: count } });
  const counts = [
    ...Object.keys(CHOICES).map((choice) => `${tally[choice]} ${choice}`),
    uncast && `${uncast} not cast`,
  ];
  const ballot = ({ choice, role_name, agent_id, reason }) =>
    h(
      ".ballot",
      ui.badge(choice, CHOICES[choice]),
      h("", who(agent_id), ui.muted(` ${role_name}`, reason && `: ${reason}`)),
    );
  return h(
    "li.vote",
    h(".between", h("h3", title), ui.badge(status.replace("_", " "), ui.tone(status))),
    description && h("p.muted", preview(description, 600)),
    h(
      ".meter",
      Object.entries(CHOICES).map(([choice, tone]) => part(tally[choice], tone)),
      part(uncast),
    ),
    h(
      ".between",
      h("small", counts.filter(Boolean).join(" · ")),
      h("small", "By ", who(proposed_by), closed_at ? `, closed ${moment(closed_at)}` : `, closes ${moment(deadline)}`),
    ),
    ballots.map(ballot),
  );
}

function drawArtifact(link, artifact) {
  const content = h("", ui.muted("Reading…"));
  const ontoggle = async ({ target }) => {
    if (!target.open) return;
    const reading = link.call("x-council/artifacts/get", { ucxl_address: artifact.ucxl_address });
    fill(
      content,
      await reading.then(
        (found) => ui.block(found.content),
        (error) => h("p.problem", error.message),
      ),
    );
  };
  return h(
    "li",
    h(
      "details.payload",
      { ontoggle },
      h("summary", h("strong", artifact.name), ui.muted(` v${artifact.version} `), ui.badge(artifact.status)),
      content,
    ),
    h(
      "small",
      `${artifact.type} · ${size(artifact.size)} · by `,
      who(artifact.submitted_by),
      ` at ${moment(artifact.submitted_at)}`,
    ),
  );
}
