// Chooses the view, keeps it fresh, and says when it cannot.

import { alerts } from "./alerts.js";
import { Refusal, request } from "./api.js";
import { card, fill, h } from "./dom.js";
import { entity } from "./entity.js";
import { input } from "./input.js";
import { learning } from "./learning.js";
import { operations } from "./operations.js";
import { overview } from "./overview.js";
import { ago, span } from "./words.js";

const VIEWS = { "": overview, entity, alerts, operations, learning, input };
// For each state of /api/health: its word, and what is wrong.
const HEALTH = {
  live: ({ seconds }) => [`Live: last reading arrived ${ago(seconds)}`],
  empty: () => ["Waiting for readings"],
  stopped: ({ seconds }) => ["Feed stopped", `No reading has arrived for ${span(seconds)}. Values and forecasts are at least that old.`],
  behind: ({ seconds }) => ["Feed behind", `The feed is behind: the newest reading is ${span(seconds)} old. Forecasts count from then, not from now.`],
  unready: ({ status }) => ["Not ready", `This worker is ${status}, so some entities and alerts may be missing.`],
  partial: ({ workers }) => ["Incomplete", `${workers} of the other workers gave no answer, so their entities and alerts are missing.`],
};
const REFRESH_MS = 1500;
const [main, link, trouble, notes] = ["main", "#link", "#trouble", "#notes"].map((selector) => document.querySelector(selector));
let update, timer, turn = 0, heardAt, scrollTo;

/** A reply that a later refresh has overtaken never arrives. */
async function get(path, params = {}) {
  const asked = turn;
  const reply = await request(`${path}?${new URLSearchParams(params)}`);
  const body = await reply.json();
  if (asked !== turn) return new Promise(() => {});
  if (!reply.ok) throw new Refusal(reply.status, body.detail);
  return body;
}

async function refresh() {
  clearTimeout(timer);
  const own = ++turn;
  try {
    const [health] = await Promise.all([get("health"), update(get)]);
    heardAt = new Date();
    tell(health.state, ...HEALTH[health.state](health));
    const faults = health.rules_faults.map((why) => `The settings file is faulty, so the alert rules stay as they were: ${why}.`);
    const unable = Object.entries(health.rules_unable_to_fire).map(([rule, why]) => `Alert ${rule} cannot fire: ${why}.`);
    const widened = Object.entries(health.faulty_conditions).map(([rule, why]) => `Alert ${rule} covers every entity, since its “where” cannot be worked out: ${why}.`);
    fill(notes, health.title && h("p.soft", health.title), [...faults, ...unable, ...widened].map((text) => h("p.banner.warn", text)));
    if (scrollTo !== null) scroll(0, scrollTo);
    scrollTo = null;
  } catch (error) {
    if (own !== turn) return;
    if (error.status === 401) return askForToken();
    const age = heardAt ? ` What is shown is from ${heardAt.toLocaleTimeString()}.` : "";
    if (error instanceof Refusal) tell("lost", "Unavailable", `No fresh data: ${error.message}.${age}`);
    else tell("lost", "Offline", `The connection to Offbeat is lost. Trying again.${age}`);
  }
  timer = setTimeout(refresh, REFRESH_MS);
}

function tell(state, word, problem = "") {
  fill(link, word);
  fill(trouble, problem);
  trouble.hidden = !problem;
  document.body.dataset.state = state;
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
  tell("locked", "Locked");
  box.focus();
}

function show(event) {
  const [, name = "", query] = location.hash.match(/^#\/([^?]*)\??(.*)/s) ?? [];
  const known = Object.hasOwn(VIEWS, name) ? name : "";
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#/${known}` ? "page" : null;
  main.replaceChildren();
  // The address holds the view, so that a link, a reload and Back all return to it.
  const params = new URLSearchParams(query);
  const set = (changes) => {
    for (const [key, value] of Object.entries(changes)) value ? params.set(key, value) : params.delete(key);
    history.replaceState(history.state, "", `#/${known}${params.size ? `?${params}` : ""}`);
    refresh();
  };
  scrollTo = history.state?.top ?? 0;
  update = VIEWS[known](main, { get: (key) => params.get(key) ?? "", set });
  if (event) main.focus({ preventScroll: true });
  refresh();
}

history.scrollRestoration = "manual"; // the browser would try before the list has been fetched
for (const leaving of ["scrollend", "click"]) addEventListener(leaving, () => scrollTo === null && history.replaceState({ top: scrollY }, ""), true);
addEventListener("hashchange", show);
addEventListener("acknowledged", refresh);
show();
