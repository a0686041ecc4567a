// Alerts that have ended.

import { card, entityAddress, entityLink, fill, h, table } from "./dom.js";
import { alertBadge, span, when } from "./words.js";

export function history(ended, named) {
  const row = (alert) => {
    const then = h("a", { href: entityAddress(alert.entity, { at: new Date(1000 * alert.start).toISOString() }) }, "Forecast then");
    return [when(alert.start), `for ${span(alert.end - alert.start)}`, [named && [entityLink(alert), " "], alertBadge(alert), ` ${alert.description} `, then]];
  };
  return table({ Began: "tight", Lasted: "tight", "What it said": "" }, ended.map(row), "None has ended lately.");
}

export function alerts(root) {
  const list = h("div.stacked");
  root.append(h("h1", "Past alerts"), card("Those that have ended, newest first", list));
  return async (get) => fill(list, history((await get("alerts")).ended, true));
}
