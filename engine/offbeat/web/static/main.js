// Chooses the view, keeps it fresh, and says when it cannot.

import { card, fill, h } from "./dom.js";
import { entity } from "./entity.js";
import { input } from "./input.js";
import { learning } from "./learning.js";
import { overview } from "./overview.js";

const VIEWS = { "": overview, entity, learning, input };
const REFRESH_MS = 1500;
const PATIENCE_MS = 8000;
const [main, link, trouble] = ["main", "#link", "#trouble"].map((selector) => document.querySelector(selector));
let update, timer, turn = 0, heardAt;

class Refusal extends Error {
  constructor(status, detail) {
    super(typeof detail === "string" ? detail : `the service answered ${status}`);
    this.status = status;
  }
}

/** A reply that a later refresh has overtaken never arrives. */
async function get(path, params = {}) {
  const token = sessionStorage.getItem("token"), asked = turn;
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const reply = await fetch(`api/${path}?${new URLSearchParams(params)}`, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await reply.json();
  if (asked !== turn) return new Promise(() => {});
  if (!reply.ok) throw new Refusal(reply.status, body.detail);
  return body;
}

async function refresh() {
  clearTimeout(timer);
  const own = ++turn;
  try {
    await update(get);
    heardAt = new Date();
    tell("Live");
  } catch (error) {
    if (own !== turn) return;
    if (error.status === 401) return askForToken();
    const age = heardAt ? ` What is shown is from ${heardAt.toLocaleTimeString()}.` : "";
    if (error instanceof Refusal) tell("Unavailable", `No fresh data: ${error.message}.${age}`);
    else tell("Offline", `The connection to Offbeat is lost. Trying again.${age}`);
  }
  timer = setTimeout(refresh, REFRESH_MS);
}

function tell(state, problem = "") {
  fill(link, state);
  fill(trouble, problem);
  trouble.hidden = !problem;
  document.body.classList.toggle("lost", Boolean(problem));
}

function askForToken() {
  const box = h("input", { type: "password", autocomplete: "off", required: true });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", box.value.trim());
    show();
  };
  const refused = sessionStorage.getItem("token") && h("p.bad", "That token was refused.");
  const form = h("form.controls", { onsubmit: submit }, h("label", "The value of http.token ", box), h("button", "Open"));
  main.replaceChildren(card("This service needs its token", refused, form));
  tell("Locked");
  box.focus();
}

function show(event) {
  const [, name = "", query] = location.hash.match(/^#\/([^?]*)\??(.*)/s) ?? [];
  const known = Object.hasOwn(VIEWS, name) ? name : "";
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#/${known}` ? "page" : null;
  main.replaceChildren();
  update = VIEWS[known](main, new URLSearchParams(query), refresh);
  if (event) main.focus();
  refresh();
}

addEventListener("hashchange", show);
show();
