// What all views use: builders of elements, redrawing on change, the theme and local storage.

/**
 * Children are appended as text nodes or elements, so no recorded string is ever read as HTML.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** Like `fill`, but a child that is there already stays in place, with its focus and its playback. */
export function arrange(node, children) {
  for (const old of [...node.children]) if (!children.includes(old)) old.remove();
  for (const [index, child] of children.entries()) {
    if (node.children[index] !== child) node.insertBefore(child, node.children[index] ?? null);
  }
  return node;
}

export function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

export const box = (className, ...children) => el("div", { className }, ...children);
export const button = (label, onclick, more = {}) => el("button", { type: "button", onclick, ...more }, label);
export const problem = (text) => el("p", { className: "problem", role: "alert" }, text);
export const note = (text) => el("p", { className: "note" }, text);
export const muted = (...children) => el("span", { className: "muted" }, ...children);
export const empty = (title, advice) => box("card empty", el("h2", {}, title), el("p", {}, advice));
export const swatch = (background) => styled(el("i", { className: "swatch" }), { background });
export const upTo = (count, start = 0) =>
  Array.from({ length: Math.max(count - start, 0) }, (_, index) => start + index);
export const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function choice(label, options, value, onchange) {
  const items = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const select = el("select", { ariaLabel: label });
  let isByMouse = false;
  for (const name of ["pointerdown", "keydown"])
    select.addEventListener(name, () => (isByMouse = name === "pointerdown"));
  select.onchange = () => {
    if (isByMouse) select.blur(); // A focused select would swallow the page's keyboard shortcuts.
    onchange(select.value);
  };
  fill(
    select,
    items.map(([value, text]) => el("option", { value }, text)),
  );
  select.value = value;
  return select;
}

/** Returns a label with a checkbox inside. The checkbox is its `input` property. */
export function checkbox(label, checked, onchange, more = {}) {
  const input = el("input", { type: "checkbox", checked, onchange: () => onchange(input.checked) });
  return Object.assign(el("label", more, input, label), { input });
}

export function pager({ page, matching, pageRows }, turnTo) {
  const last = Math.ceil(matching / pageRows) - 1;
  const turn = (label, to) => button(label, () => turnTo(to), { disabled: to < 0 || to > last });
  const place = `Page ${(page + 1).toLocaleString("en")} of ${(last + 1).toLocaleString("en")}`;
  return last > 0 && box("bar pager", turn("Previous", page - 1), muted(place), turn("Next", page + 1));
}

/** Whether a key press is text for a field, or a shortcut of the browser, and so not for the page. */
export function isTyping(event) {
  const isField = event.target.matches?.("select, textarea, input:not([type=range], [type=checkbox])");
  return isField || event.altKey || event.ctrlKey || event.metaKey;
}

// While a pointer is held down, this has the promise that resolves on its release.
let press = null;
addEventListener(
  "pointerdown",
  (event) => {
    if (!(event.target instanceof HTMLSelectElement)) press ??= Promise.withResolvers();
  },
  true,
);
for (const name of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(
    name,
    (event) => {
      if (name === "blur" && event.target !== window) return;
      setTimeout(press?.resolve ?? (() => {}));
      press = null;
    },
    true,
  );
}

/** Waits until the mouse is not pressed. A button that is replaced in mid-click loses the click. */
export const released = () => press?.promise;

/**
 * Returns a function that calls `load` and passes the data to `draw`, unless the data is unchanged or a newer call has
 * begun. Its `forget()` makes the next call draw even unchanged data.
 */
export function whenChanged(load, draw) {
  let [previous, latest] = [undefined, 0];
  const refresh = async () => {
    const call = ++latest;
    const data = await load();
    await released();
    const text = JSON.stringify(data);
    if (call !== latest || text === previous) return;
    previous = text;
    try {
      await draw(data);
    } catch (error) {
      previous = undefined;
      throw error;
    }
  };
  return Object.assign(refresh, { forget: () => (previous = undefined) });
}

export function startThemes() {
  const { dataset } = document.documentElement;
  dataset.theme = stored("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  document.getElementById("theme").onclick = () => {
    dataset.theme = dataset.theme === "dark" ? "light" : "dark";
    store("theme", dataset.theme);
    dispatchEvent(new Event("themechange"));
  };
}

/** Reads local storage. Returns null if the browser refuses access, as it does for some local files. */
export function stored(name) {
  try {
    return localStorage.getItem(name);
  } catch {
    return null;
  }
}

export function store(name, text) {
  try {
    localStorage.setItem(name, text);
  } catch {
    // The choice then lasts for this visit only.
  }
}
