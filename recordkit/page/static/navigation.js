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

/** Notes a change in the URL alone, for a view that has made it already. */
export function remember(changes) {
  history.replaceState(null, "", link({ ...currentState(), ...changes }));
  dispatchEvent(new Event("remembered"));
}

let queue = Promise.resolve();

/** Runs an action after those before it, so that keys which are typed ahead of a slow link all count. */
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

export const lines = (text) => text?.split("\n").filter(Boolean);

/** A list for the URL, where an empty one differs from none. */
export const joined = (items) => items.join("\n") || "\n";
