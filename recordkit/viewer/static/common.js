// Building elements, asking the server, and keeping state in the URL.

/** Children are appended as text nodes or elements, so no recorded string is ever read as HTML. */
export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const box = (className, ...children) => el("div", { className }, ...children);
export const button = (label, onclick, more = {}) => el("button", { onclick, ...more }, label);
export const problem = (text) => el("p", { className: "problem", role: "alert" }, text);
export const muted = (...children) => el("span", { className: "muted" }, ...children);
export const empty = (title, advice) => box("card empty", el("h2", {}, title), el("p", {}, advice));

export function choice(label, options, value, onchange) {
  const items = options.map((each) => (Array.isArray(each) ? each : [each, each]));
  const select = el("select", { ariaLabel: label, onchange: () => onchange(select.value) });
  fill(select, items.map(([value, text]) => el("option", { value }, text)));
  select.value = value;
  return select;
}

export function pager(data, state) {
  const page = Number(state.page ?? 0);
  const last = Math.ceil(data.matching / data.pageRows) - 1;
  const turn = (label, to) => button(label, () => go({ ...state, page: to }), { disabled: to < 0 || to > last });
  return last > 0 && box("bar", turn("Previous", page - 1), muted(`Page ${page + 1} of ${last + 1}`), turn("Next", page + 1));
}

export function number(value) {
  if (typeof value !== "number") return String(value);
  return Number.isInteger(value) ? value.toLocaleString("en") : String(Number(value.toPrecision(5)));
}

export function query(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== undefined && value !== ""));
}

export async function request(name, parameters = {}) {
  const offline = document.getElementById("offline");
  const response = await fetch(`${name}?${query(parameters)}`, { headers: { "X-Recordkit": "page" } }).catch((error) => {
    offline.hidden = false;
    throw error;
  });
  offline.hidden = true;
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ error: "The viewer failed. Its terminal has the details." }));
  throw new Error(body.error);
}

export const ask = async (name, parameters) => (await request(name, parameters)).json();

export function link({ view, ...parameters }) {
  return `#/${view}?${query(parameters)}`;
}

export function go(state) {
  location.hash = link(state);
}

export function currentState() {
  const [view, parameters] = location.hash.slice(2).split("?");
  return { ...Object.fromEntries(new URLSearchParams(parameters)), view };
}

/** Returns a function that loads again, and draws only if something has changed. */
export function whenChanged(load, draw) {
  let previous;
  return async () => {
    const data = await load();
    const text = JSON.stringify(data);
    if (text !== previous) await draw(data);
    previous = text;
  };
}
