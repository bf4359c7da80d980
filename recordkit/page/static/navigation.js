// Keeps the page's state in its URL.

/** @typedef {Record<string, any>} State All that a page shows, which its URL holds. */

export function query(parameters) {
  return new URLSearchParams(
    Object.entries(parameters).filter(([, value]) => value !== undefined && value !== null && value !== ""),
  );
}

/** @param {State} state */
export function link({ view, ...parameters }) {
  return `#/${view}?${query(parameters)}`;
}

/** @returns {State} */
export function currentState() {
  const [view, parameters] = location.hash.slice(2).split("?");
  return { ...Object.fromEntries(new URLSearchParams(parameters)), view };
}

/** Opens a state, as a new entry of the history. */
export function go(state) {
  if (link(state) !== location.hash) history.pushState(null, "", link(state));
  dispatchEvent(new Event("popstate"));
}

/** Changes some of the state that is open. */
export const change = (changes) => go({ ...currentState(), ...changes });

/** Writes a change to the URL without redrawing or adding to the history, for a view that already shows it. */
export function remember(changes) {
  history.replaceState(null, "", link({ ...currentState(), ...changes }));
  dispatchEvent(new Event("remembered"));
}

let queue = Promise.resolve();

/** Runs an action once the earlier ones have finished, so that no key press is lost on a slow connection. */
export function inOrder(action) {
  queue = queue.then(action).catch(() => {}); // The view shows what has failed.
}

/** The episode that was open last, with its row in the table, to which the table returns. */
export const lastShown = { rec: null, id: null, row: 0 };

/** The keys that go to the next and the previous episode. */
export const STRIDES = new Map([
  ["j", 1],
  ["n", 1],
  ["k", -1],
  ["p", -1],
]);

/** Reads a list from a URL parameter, which has an item on each line. */
export const lines = (text) => text?.split("\n").filter(Boolean);

/** Writes a list as a URL parameter. An empty list is a newline, so that it differs from an absent parameter. */
export const joined = (items) => items.join("\n") || "\n";
