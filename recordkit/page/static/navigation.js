// Keeps the page's state in its URL.

export function query(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== undefined && value !== null && value !== ""));
}

export function link({ view, ...parameters }) {
  return `#/${view}?${query(parameters)}`;
}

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

export const lines = (text) => text?.split("\n").filter(Boolean);

/** A list for the URL, where an empty one differs from none. */
export const joined = (items) => items.join("\n") || "\n";
