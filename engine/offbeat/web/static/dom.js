// Elements. Text only ever enters the page as text nodes, so names from feeds cannot become markup.

const SVG = ["svg", "circle", "polygon", "text", "title", "g"];

/** `spec` is a tag and its classes, such as "td.number". An object among the parts gives properties. */
export function h(spec, ...parts) {
  const [tag, ...classes] = spec.split("."), drawn = SVG.includes(tag);
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat(Infinity)) {
    if (part?.constructor !== Object) part && element.append(part);
    else for (const [name, value] of Object.entries(part)) drawn && !name.startsWith("on") ? element.setAttribute(name, value) : (element[name] = value);
  }
  return element;
}

/** Replaces an element's children if they differ, and keeps the keyboard's place among their links and buttons. */
export function fill(element, ...parts) {
  const fresh = h("div", ...parts);
  const same = (node, place) => node.isEqualNode(element.childNodes[place]);
  if (fresh.childNodes.length === element.childNodes.length && [...fresh.childNodes].every(same)) return;
  const target = (control) => control.href ?? control.value;
  const focused = element.contains(document.activeElement) && target(document.activeElement);
  const links = () => [...element.querySelectorAll("a, button")].filter((link) => target(link) === focused), which = links().indexOf(document.activeElement);
  element.replaceChildren(...fresh.childNodes);
  if (focused) (links()[which] ?? links()[0])?.focus({ preventScroll: true });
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

export function entityAddress(name, more = {}) {
  return `#/entity?${new URLSearchParams({ name, ...more })}`;
}

export function entityLink({ entity, label }) {
  return h("a", { href: entityAddress(entity) }, label ? `${label} (${entity})` : entity);
}
