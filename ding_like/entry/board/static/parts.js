// Small parts of both pages. Text reaches the page only as text nodes, never as HTML.
"use strict";

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Leaves equal children alone, so that a refresh takes away no selection, tooltip or click.
function show(parent, ...children) {
  const fresh = [...html("div", {}, ...children).childNodes];
  fresh.forEach((child, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(child);
    else if (old.nodeName === "TBODY" && child.nodeName === "TBODY") show(old, ...child.childNodes);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const precise = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const count = (value) => (value == null ? "" : compact.format(value));
const score = (value) => (value == null ? "" : precise.format(value));
const percent = (share) => (share == null ? "" : `${Math.round(100 * share)}%`);

function duration(seconds) {
  if (seconds == null) return "";
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(seconds / size)} ${unit}`;
}

const badge = (status, text = status) => html("span", { class: "badge", "data-status": status }, text);

const bar = (share, status) =>
  html("span", { class: "bar", "data-status": status }, html("span", { style: `width: ${percent(Math.min(share, 1))}` }));

const runLink = (name) => `#${new URLSearchParams({ run: name })}`;

const NO_LIMIT = 1e10;
const hasBudget = (run) => run.budget > 0 && run.budget < NO_LIMIT;
