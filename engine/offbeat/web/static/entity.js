// One entity: its alerts, a panel for each variable, and any forecast that it had in the past.

import { openAlert } from "./acknowledge.js";
import { history } from "./alerts.js";
import { card, fill, h, table } from "./dom.js";
import { Panel } from "./panel.js";
import { ago, chance, clock, estimate, number, percent, place, when } from "./words.js";

const KEYS = [["dots", "readings"], ["", "forecast"], ["earlier", "earlier forecasts"], ["limit", "alert threshold"], ["outside", "outside forecast"]];

export function entity(root, view) {
  const name = view.get("name"), panels = new Map();
  const [title, facts, notices, grid, complaint, omitted, past, ended] = ["h1", "p.soft", "div", "div.grid.charts", "span.bad", "p.soft", "div", "div.stacked"].map((spec) => h(spec));
  const horizon = h("input", { size: 7, value: view.get("horizon"), onchange: () => view.set({ horizon: horizon.value.trim() }) });
  const made = h("select", { onchange: () => view.set({ made: made.value }) });
  const moment = h("input", { type: "datetime-local", value: local(view.get("at")), onchange: () => view.set({ at: moment.value && new Date(moment.value).toISOString() }) });
  const keys = KEYS.map(([style, text]) => h(`small.key.${style}`, text));
  const present = [h("label", "Forecast ahead by ", horizon), complaint, h("label", "Earlier forecasts made ", made, " before")];
  const legend = h("div.controls", keys), before = card("Past alerts", ended);
  complaint.role = "alert";
  before.hidden = true;
  fill(title, name);
  root.append(title, facts, notices, h("div.controls", present, h("label", "The forecast as it was at ", moment)), past, legend, grid, omitted, before);
  let refused, recalled = { at: "" };

  async function latest(get) {
    const typed = view.get("horizon");
    if (typed !== refused) fill(complaint);
    try {
      return await get("entity", { entity: name, ...(typed && typed !== refused && { horizon: typed }) });
    } catch (error) {
      if (error.status === 404) return null;
      if (error.status !== 422 || !typed || typed === refused) throw error;
      refused = typed;
      fill(complaint, error.message);
      return latest(get);
    }
  }

  async function recall(get, at) {
    try {
      return { at, message: at && (await get("forecast", { entity: name, origin: at })) };
    } catch (error) {
      if (![404, 422].includes(error.status)) throw error;
      return { at };
    }
  }

  return async (get) => {
    const found = await latest(get), variables = found?.variables ?? [];
    if (recalled.at !== view.get("at")) recalled = await recall(get, view.get("at"));
    for (const control of [...present, legend]) control.hidden = !found;
    keys.at(-1).hidden = !variables.some((one) => one.outside.some((value) => value !== null));
    grid.classList.toggle("stale", Boolean(found?.stale));
    fill(title, found?.label ? `${found.label} (${name})` : name, found && place(found) && h("span.place", ` ${place(found)}`));
    fill(facts, found && `Forecast from readings up to ${clock(found.origin, found.now)}, by the model ${found.model}. ${percent(found.interval)} of readings should fall in the likely range.`);
    fill(omitted, found?.omitted > 0 && `${number(found.omitted)} rarer variables are not drawn.`);
    fill(notices, found ? warnings(found) : h("p.banner.warn", "Nothing is being forecast under this name. It has been closed or forgotten, or was never seen."));
    fill(past, recalled.at && recollection(recalled.message, variables));
    const pastAlerts = [...(found?.ended ?? []), ...(found?.historic ?? [])];
    before.hidden = !pastAlerts.length;
    fill(ended, history(pastAlerts, false));
    keys.at(-2).hidden = !variables.some((one) => one.thresholds.length);
    if (!made.length && variables.length) {
      const leads = Object.keys(variables[0].earlier);
      made.append(...leads.map((lead) => new Option(lead)));
      made.value = leads.includes(view.get("made")) ? view.get("made") : leads.at(-1);
    }
    if (variables.length) horizon.placeholder = found.horizon;
    for (const known of panels.keys()) if (!variables.some((one) => one.name === known)) panels.delete(known);
    for (const one of variables) if (!panels.has(one.name)) panels.set(one.name, new Panel(one));
    const wanted = variables.map((one) => panels.get(one.name).element);
    if (wanted.length !== grid.children.length || wanted.some((panel, at) => panel !== grid.children[at])) grid.replaceChildren(...wanted);
    for (const one of variables) panels.get(one.name).show(one, found, made.value);
  };
}

/** As a datetime-local input takes it. */
function local(text) {
  const time = new Date(text);
  return isNaN(time) ? "" : new Date(time - 60_000 * time.getTimezoneOffset()).toISOString().slice(0, 16);
}

function warnings({ stale, behind, age, origin, now, alerts }) {
  return [
    stale && h("p.banner", `Stale: the last reading arrived ${ago(age)}, so this forecast has run out.`),
    !stale && behind && h("p.banner.warn", `Behind: the newest reading is from ${clock(origin, now)}, ${ago(now - origin)}. The forecast counts from then, not from now.`),
    alerts.map((alert) => h(`div.banner.alert.open-alert.${alert.rule ? "" : "warn"}`, openAlert(alert, now))),
  ];
}

/** A message as it was published. */
function recollection(message, variables) {
  if (!message) return h("p.banner.warn", "No forecast from that time or before is kept.");
  const seconds = (text) => Date.parse(text) / 1000, origin = seconds(message.origin);
  const rows = Object.entries(message.variables).map(([name, entry]) => {
    const own = { unit: entry.unit, turn: variables.find((one) => one.name === name)?.turn };
    const said = (at) => {
      const [middle, range] = estimate(entry.value[at], entry.lower[at], entry.upper[at], own);
      return entry.chance ? `${chance(entry.chance[at])} chance of any` : [h("b", middle), h("small.soft", ` ${range}`)];
    };
    return [name, h("div.values.even", message.times.map((time, at) => h("span", h("span.soft", `${clock(seconds(time), origin)} `), said(at))))];
  });
  const source = h("p.soft", `From readings up to ${when(origin)}. Published ${when(seconds(message.issued_at))} by the model ${message.model}.`);
  const open = (message.alerts ?? []).map((alert) => h("p.bad", `▲ The alert ${alert.rule} was open.`));
  return card("The forecast as it was", source, open, h("div.stacked", table({ Variable: "", Forecast: "" }, rows, "It had no variables.")));
}
