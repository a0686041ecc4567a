// Who needs attention and why, then everyone.

import { openAlert } from "./acknowledge.js";
import { card, entityAddress, entityLink, fill, h, table } from "./dom.js";
import { AS_READ, ago, alertBadge, number, place, quantity } from "./words.js";

const FIRST = { urgent: 8, rows: 20 }, MOST = 500;
const AGED = 900; // seconds before its entity's newest reading, from which a value says how old it is
const LABELLED = 30; // stations, up to which each is named on the plot

export function overview(root, view) {
  const [heading, urgent, list, count, plot] = ["h2", "div", "div.stacked", "span.soft", "div"].map((spec) => h(spec));
  const size = (name) => Math.min(Math.max(parseInt(view.get(name)) || FIRST[name], 1), MOST);
  const more = (name, text) => h("button", { hidden: true, onclick: () => view.set({ [name]: Math.min(4 * size(name), MOST) }) }, text);
  const [moreUrgent, moreRows] = [more("urgent", "Show more that need attention"), more("rows", "Show more")];
  const search = h("input", { type: "search", value: view.get("search"), placeholder: "Name, ward or bed", ariaLabel: "Search entities", oninput: () => view.set({ search: search.value, rows: "" }) });
  const map = card("Where they are", plot);
  map.hidden = true;
  fill(heading, "Needs attention");
  root.append(
    h("section.card.attention", heading, h("p.unknown.warn", "Not known just now: alerts may be missing from this list."), urgent, moreUrgent),
    h("div.beside", h("section.card", h("div.row", h("h2", "Everyone"), search), list, h("div.controls", count, moreRows)), map),
  );

  return async (get) => {
    const found = await get("entities", { search: search.value, limit: size("rows"), urgent: size("urgent") }), { now } = found;
    fill(heading, found.needing ? `Needs attention: ${number(found.needing)}` : "Needs attention");
    fill(urgent, found.needing ? h("ul.plain", found.attention.map((row) => trouble(row, now))) : h("p.all-clear", "No alert is open, and no sensor looks faulty."), found.historic > 0 && historic(found.historic));
    const nothing = search.value.trim() ? "No name, ward or bed has that in it." : "No readings have arrived yet.";
    fill(list, table({ Name: "", "Newest reading": "tight", "Present values": "" }, found.entities.map((row) => listed(row, now)), nothing));
    fill(count, found.total > 0 && `${number(found.entities.length)} of ${number(found.total)}`);
    moreUrgent.hidden = found.attention.length >= Math.min(found.needing, MOST);
    moreRows.hidden = found.entities.length >= Math.min(found.total, MOST);
    map.hidden = !found.places.length;
    fill(plot, found.places.length > 0 && stations(found.places));
  };
}

function historic(count) {
  const who = count === 1 ? "One entity has" : `${number(count)} entities have`;
  return h("p.warn", `${who} only readings from the past, which page no one. For a live one, check its device's clock.`);
}

function values(row, now) {
  const one = (own) => h("span", h("span.soft", `${own.name} `), h("b", quantity(own.value, own, AS_READ)), row.origin - own.time > AGED && h("small.soft", ` ${ago(now - own.time)}`));
  return h("div.values", row.values.map(one));
}

function trouble(row, now) {
  const silence = row.stale && h("p", h("span.badge.soft", "■ stale"), ` Its last reading arrived ${ago(row.age)}.`);
  const late = row.behind && h("p", h("span.badge.soft", "■ behind"), " Its readings are so old that its forecast has run out.");
  const name = h("div.row", h("h3", entityLink(row), " ", h("span.place", place(row))), h("small.soft", `newest reading ${ago(now - row.origin)}`));
  return h("li", name, row.alerts.map((alert) => h("div.open-alert", openAlert(alert, now))), silence, late, values(row, now));
}

function listed(row, now) {
  const marks = [row.alerts.map(alertBadge), (row.stale || row.behind) && h("span.badge.soft", row.stale ? "■ stale" : "■ behind"), row.historic && h("span.badge.soft", "△ historic")];
  return [[entityLink(row), " ", h("span.soft", place(row)), " ", marks], ago(now - row.origin), values(row, now)];
}

/** To scale, with north up. The list leads to the same places by keyboard. */
function stations(places) {
  const mean = (numbers) => numbers.reduce((a, b) => a + b) / numbers.length, radians = Math.PI / 180;
  const middle = Math.atan2(...[Math.sin, Math.cos].map((part) => mean(places.map((one) => part(one.longitude * radians))))) / radians;
  const shrink = Math.cos(mean(places.map((one) => one.latitude)) * radians);
  const axes = [places.map((one) => (((one.longitude - middle + 900) % 360) - 180) * shrink), places.map((one) => -one.latitude)];
  const ends = axes.map((axis) => [Math.min(...axis), Math.max(...axis)]), degrees = Math.max(...ends.map(([low, high]) => high - low));
  const [xs, ys] = axes.map((axis, which) => axis.map((value) => (220 * (value - mean(ends[which]))) / (degrees || 1)));
  const marks = places.map(({ entity, attention }, at) =>
    h(
      `g.${attention ? "bad" : "line"}`,
      { transform: `translate(${xs[at].toFixed(1)} ${ys[at].toFixed(1)})`, onclick: () => (location.hash = entityAddress(entity)) },
      h("title", entity),
      attention ? h("polygon", { points: "0,-8 7,5 -7,5" }) : h("circle", { r: 4 }),
      places.length <= LABELLED && h("text", { y: 19 }, entity.slice(0, 12)),
    ),
  );
  const half = Math.max(...ys) + 28, box = { viewBox: `-150 ${-half} 300 ${2 * half}`, role: "img", "aria-label": "Stations by their coordinates" };
  return [h("svg.map", box, marks.reverse()), h("small.soft", `▲ needs attention. North is up; they span ${number(111.2 * degrees, 2)} km.`)];
}
