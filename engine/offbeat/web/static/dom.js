// Elements and wording. Text only ever enters the page as text nodes, so names from feeds cannot become markup.

/** `spec` is a tag and its classes, such as "td.number". */
export function h(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat()) {
    if (part?.constructor === Object) Object.assign(element, part);
    else if (part !== null && part !== undefined && part !== false) element.append(part);
  }
  return element;
}

/** Replaces an element's children if they differ, and keeps the keyboard's place among their links. */
export function fill(element, ...parts) {
  const fresh = h("div", ...parts);
  const same = (node, place) => node.isEqualNode(element.childNodes[place]);
  if (fresh.childNodes.length === element.childNodes.length && [...fresh.childNodes].every(same)) return;
  const focused = element.contains(document.activeElement) && document.activeElement.href;
  element.replaceChildren(...fresh.childNodes);
  if (focused) [...element.querySelectorAll("a")].find((link) => link.href === focused)?.focus({ preventScroll: true });
}

export function card(title, ...parts) {
  return h("section.card", h("h2", title), ...parts);
}

/** `columns` maps each heading to its cells' classes. */
export function table(columns, rows, empty) {
  if (!rows.length) return h("p.soft", empty);
  const classes = Object.values(columns);
  const head = h("tr", Object.keys(columns).map((name, place) => h(`th.${classes[place]}`, { scope: "col" }, name)));
  const body = rows.map((cells) => h("tr", cells.map((cell, place) => h(`td.${classes[place]}`, cell))));
  return h("table", h("thead", head), h("tbody", body));
}

export function entityLink(name) {
  return h("a", { href: `#/entity?${new URLSearchParams({ name })}` }, name);
}

export function alertBadge(alert) {
  const sensor = alert.entity === null ? `${alert.kind} drift` : `${alert.variable ?? ""} ${alert.kind}`;
  return h(`span.badge.${alert.rule ? "bad" : "warn"}`, alert.rule ?? sensor.trim());
}

export function number(value, digits = 3) {
  if (value === null || value === undefined) return "–";
  const whole = Math.abs(value) >= 10 ** (digits - 1);
  return value.toLocaleString("en", whole ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits, maximumFractionDigits: 4, roundingPriority: "lessPrecision" });
}

export function percent(share) {
  return share === null ? "–" : `${Math.round(100 * share)}%`;
}

export function span(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  const units = [["d", 86400, 2], ["h", 3600, 2], ["min", 60, 2], ["s", 1, 1]];
  const [unit, size] = units.find(([, size, least]) => seconds >= least * size) ?? ["ms", 0.001];
  return `${number(seconds / size, 2)} ${unit}`;
}

export function ago(seconds) {
  return seconds < 1 ? "just now" : `${span(seconds)} ago`;
}

const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

export function when(seconds) {
  return seconds ? DATE.format(1000 * seconds) : "at the start";
}
