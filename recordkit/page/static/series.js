// Which series each plot has, and how that is written in the URL.
//
// A plot is a list of parts, each a key's `name` with its `entries`, or with none for all of them.
// In the URL, plots are lines and parts are apart by tabs: "action", or "observation[0,3]".
import { upTo } from "./common.js";
import { entryCount, isChoice, sizeOf } from "./keys.js";

const [MOST_OBSERVATIONS, MOST_OTHERS] = [3, 3];

export function parsePlot(text, keys) {
  return text.split("\t").flatMap((part) => {
    const [, name, entries] = keys.has(part) ? [part, part] : (part.match(/^(.*)\[([\d,]+)\]$/s) ?? []);
    const within = entries
      ?.split(",")
      .map(Number)
      .filter((entry) => keys.has(name) && entry < entryCount(keys.get(name)));
    return keys.has(name) && isPlottable(keys.get(name)) && within?.length !== 0 ? [{ name, entries: within }] : [];
  });
}

export const writePlot = (parts) =>
  parts.map(({ name, entries }) => (entries ? `${name}[${entries}]` : name)).join("\t");
export const isPlottable = (key) => key.kind !== "text" && sizeOf(key) > 0;
export const entriesOf = (part, keys) => part.entries ?? upTo(entryCount(keys.get(part.name)));

/** Rewards, their terms, actions, flags, what the policy noted, and the first observations. */
export function defaultPlots(keys) {
  const all = [...keys.values()].filter((key) => isPlottable(key) && key.kind !== "picture");
  const having = (test) => all.filter(test);
  const isEnding = (key) => /(^|\/)(done|terminated|truncated)$/.test(key.name);
  const actions = having((key) => key.role === "action");
  const seen = having(
    (key) =>
      key.role === "observation" &&
      !key.isResult &&
      key.kind !== "flag" &&
      keys.get(`next/${key.name}`)?.role !== "term",
  );
  const apart = (list, most) => list.slice(0, most).map((key) => [key]);
  const terms = having((key) => key.role === "term" && key.kind === "number");
  return [
    having((key) => key.role === "reward"),
    terms.filter((key) => sizeOf(key) === 1),
    actions.filter(isChoice),
    actions.filter((key) => !isChoice(key)),
    ...apart(
      terms.filter((key) => sizeOf(key) > 1),
      MOST_OTHERS,
    ),
    ...apart(
      having((key) => key.role === "other" && key.kind !== "flag" && !key.name.startsWith("collector/")),
      MOST_OTHERS,
    ),
    ...apart(seen, MOST_OBSERVATIONS),
    having(
      (key) =>
        key.kind === "flag" &&
        key.isResult &&
        !(isEnding(key) && key.name.split("/").length > 2) &&
        key.name !== "next/done",
    ),
  ]
    .filter((list) => list.length)
    .map((list) => list.map(({ name }) => ({ name })));
}

/** With an entry added, or taken out if it was there. Without `entry`, the whole key. */
export function toggled(parts, key, entry, keys) {
  const own = parts.find((part) => part.name === key.name);
  const now = own ? entriesOf(own, keys) : [];
  const changed = now.includes(entry) ? now.filter((each) => each !== entry) : [...now, entry].sort((a, b) => a - b);
  const entries = entry !== undefined ? changed : own && !own.entries ? [] : undefined;
  const part = { name: key.name, entries: entries?.length === entryCount(key) ? undefined : entries };
  return (own ? parts.map((each) => (each === own ? part : each)) : [...parts, part]).filter(
    (each) => each.entries?.length !== 0,
  );
}
