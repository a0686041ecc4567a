// Alerts that have ended, and historic ones, whose readings were already old when they arrived.

import { card, entityAddress, entityLink, fill, h, table } from "./dom.js";
import { AS_READ, alertBadge, number, quantity, span, when } from "./words.js";

// By an end's reason. Its description says more.
const ENDINGS = {
  unlikely: "No longer likely",
  corrected: "Reading corrected",
  closed: "Closed",
  merged: "Merged",
  erased: "Erased",
  excluded: "Outside the rule",
  rule_changed: "Rule changed",
  superseded: "Superseded",
};

/** Only a recovery looks like good news. */
function ending(alert) {
  if (alert.end === null) return h("span.soft", "No end yet");
  if (alert.reason === "recovered") return h("span.good", alert.kind === "silence" ? "✓ Readings resumed" : "✓ Recovered");
  if (alert.reason === "silent") return h("b.bad", "■ Readings stopped");
  return ENDINGS[alert.reason] ?? "Ended";
}

function worst(alert) {
  const limit = alert.below === null ? `above ${number(alert.above, ...AS_READ)}` : `below ${number(alert.below, ...AS_READ)}`;
  return Number.isFinite(alert.worst) && `At its worst ${alert.variable} was ${quantity(alert.worst, alert, AS_READ)}, ${limit}. `;
}

export function history(past, named) {
  const row = (alert) => {
    const address = entityAddress(alert.entity, { at: new Date(1000 * alert.start).toISOString() });
    const after = alert.historic ? h("span.soft", "These readings arrived late, and paged no one.") : h("a", { href: address }, "Forecast then");
    const seen = alert.acknowledged_by && h("span.soft", "Acknowledged by ", h("bdi", alert.acknowledged_by), ". ");
    const lasted = alert.end !== null && `for ${span(alert.end - alert.start)}`;
    return [when(alert.start), lasted, ending(alert), [named && [entityLink(alert), " "], alertBadge(alert), alert.end === null && worst(alert) ? " " : ` ${alert.description} `, worst(alert), seen, after]];
  };
  return table({ Began: "tight", Lasted: "tight", "How it ended": "tight", "What happened": "" }, past.map(row), "None has ended lately.");
}

export function alerts(root) {
  const recent = h("div.stacked");
  const archived = h("div.stacked");
  const historic = card("Historic: found in readings from the past", archived);
  historic.hidden = true;
  root.append(h("h1", "Past alerts"), card("Those that have ended, newest first", recent), historic);
  return async (get) => {
    const found = await get("alerts");
    fill(recent, history(found.ended, true));
    fill(archived, history(found.historic, true));
    historic.hidden = !found.historic.length;
  };
}
