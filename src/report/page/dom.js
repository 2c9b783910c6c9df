// Elements, numbers and the parts that all sections share. Strings only ever become text nodes.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}
const present = (nested) =>
  nested.flat(Infinity).filter((child) => child != null && child !== false);
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (x, y, text, anchor = "middle", kind = "") =>
  svg("text", {x, y, "text-anchor": anchor, class: kind}, text);

const range = (count) => Array.from({length: count}, (_, i) => i);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const color = (index) => `var(--c${index % 8})`;

// 0.0312, 4.5e-5, 52.5k, 1.2G
function number(value, digits = 3) {
  if (!Number.isFinite(value)) return "–";
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  if (size > 0 && (size < 1e-3 || size >= 1e18)) return rounded.toExponential();
  const power = size < 1000 ? 0 : Math.floor(Math.log10(size) / 3);
  return Number((rounded / 1000 ** power).toPrecision(digits)) + " kMGTP"[power].trim();
}
const count = (value, digits) => number(value, digits).replace("G", "B");
const inUnits = (value, unit) =>
  number(value).replace(/[kMGTP]?$/, (prefix) => ` ${prefix}`) + unit;
const whole = (value) => Math.round(value).toLocaleString("en");
const fixed = (value, places) => (Math.abs(value) < 1e6 ? value.toFixed(places) : number(value));
const percent = (share) => `${fixed(100 * share, share < 0.1 ? 1 : 0)}%`;
const plural = (amount, thing) => `${whole(amount)} ${thing}${amount === 1 ? "" : "s"}`;
function duration(seconds) {
  const units = [[86400 * 2, 86400, "days"], [3600, 3600, "h"], [120, 60, "min"], [1, 1, "s"]];
  const [, size, name] = units.find(([least]) => seconds >= least) ?? [0, 1e-3, "ms"];
  return `${number(seconds / size)} ${name}`;
}

const dot = (paint) => html("span", {class: "dot", style: `background:${paint}`});
const legend = (names, first = 0) => html(
  "div", {class: "legend"}, names.map((name, i) => html("span", {}, dot(color(first + i)), name)));
const card = (title, aside, ...body) =>
  html("div", {class: "card"}, title && html("header", {}, html("h3", {}, title), aside), body);
const grid = (least, ...cards) => html("div", {class: "grid", style: `--least:${least}px`}, cards);
const section = (title, controls, ...body) =>
  html("section", {}, html("header", {}, html("h2", {}, title), controls), body);

// Each column is [heading, cell of a row, class]. One that no row has a cell for is left out.
function table(columns, rows) {
  const used = columns.filter(([, cell]) => rows.some((row, i) => cell(row, i) != null));
  const line = (tag, content) =>
    html("tr", {}, used.map((column) => html(tag, {class: column[2] ?? ""}, content(column))));
  const body = rows.map((row, i) => line("td", ([, cell]) => cell(row, i) ?? "–"));
  return html("div", {class: "scroll"}, html("table", {}, line("th", ([name]) => name), body));
}

// `parts` is {name: amount}, and `full` the amount that fills the bar.
function bar(parts, full, {show = number, first = 0, limit} = {}) {
  const pieces = Object.entries(parts).map(([name, amount], i) => html("i", {
    style: `width:${(100 * amount) / full}%;background:${color(first + i)}`,
    ...tipFor(() => `${name}: ${show(amount)}`),
  }));
  const mark = limit && html("b", {style: `left:${(100 * limit) / full}%`});
  return html("div", {class: "bar"}, pieces, mark);
}

function choice(names, choose) {
  const press = (chosen) => {
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === chosen));
    choose(names[chosen]);
  };
  const buttons = names.map(
    (name, i) => html("button", {"aria-pressed": i === 0, onclick: () => press(i)}, name));
  return html("div", {class: "choice"}, buttons);
}

const tip = html("div", {id: "tip"});
function showTip(event, ...content) {
  tip.replaceChildren(...present(content));
  const right = event.clientX + 14;
  const left = right + tip.offsetWidth < innerWidth - 20 ? right : right - 28 - tip.offsetWidth;
  tip.style.left = `${Math.max(0, left)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}
const tipFor = (content) => ({
  onpointermove: (event) => showTip(event, content(event)),
  onpointerleave: () => tip.replaceChildren(),
});

// A drawing that fills its card's width. `draw(width)` gives an svg, and is called by redraw().
const figures = [];
function figure(draw) {
  const holder = html("div", {class: "scroll"});
  figures.push(() => holder.replaceChildren(draw(Math.max(holder.clientWidth, 200))));
  return holder;
}
const redraw = () => figures.forEach((draw) => draw());
