// Signing in. The token is kept for this tab alone, and never appears in an address.
import { h } from "./dom.js";
import { Channel } from "./link.js";
import { code } from "./widgets.js";

const KEY = "mapnode.token";

export const storedToken = () => sessionStorage.getItem(KEY);
export const forgetToken = () => sessionStorage.removeItem(KEY);

/** The ticket that `mapnode console` put in the address, which is taken out of it. */
export function takeTicket() {
  const ticket = /^#ticket=([\w-]+)/.exec(location.hash)?.[1];
  if (ticket) history.replaceState(null, "", "#/");
  return ticket;
}

export async function redeem(ticket) {
  const channel = new Channel();
  try {
    await channel.opened.catch(async () => Promise.reject(new Error(await whyUnreachable())));
    sessionStorage.setItem(KEY, (await channel.call("x-console/redeem", { ticket })).token);
  } finally {
    channel.close();
  }
}

/** A page is not told why its WebSocket failed. If plain HTTP works, it is the origin that was refused. */
export async function whyUnreachable() {
  const answers = await fetch("healthz").then(
    (response) => response.ok,
    () => false,
  );
  if (!answers) return "The node cannot be reached.";
  return `The node refuses this page's WebSocket. Start it with --allow-origin ${location.origin}, and let any proxy pass upgrades.`;
}

export function signInPage(problem, signedIn) {
  const input = h("input", {
    id: "token",
    type: "password",
    autocomplete: "off",
    required: true,
    placeholder: "map_…",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY, input.value.trim());
    signedIn();
  };
  return h(
    "main.sign-in",
    h(
      "form.panel",
      { onsubmit },
      h("img", { src: "console/icon.svg", alt: "", width: 44, height: 44 }),
      h("h1", "Sign in to mapnode"),
      h("p.muted", "Run ", code("mapnode console"), " to open this page signed in, or paste a token."),
      h("p.problem", { role: "alert" }, problem && problem[0].toUpperCase() + problem.slice(1)),
      h("label", { for: "token" }, "Token"),
      input,
      h("button.primary", "Sign in"),
    ),
  );
}
