// Which series each plot has, and how that is written in the URL.
//
// A plot is a list of parts, each a key's `name` with its `entries`. A part without `entries` shows the whole key.
// In the URL, each plot is a line, with tabs between its parts: "action", or "observation[0,3]".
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
  const plottable = [...keys.values()].filter((key) => isPlottable(key) && key.kind !== "picture");
  const isEnding = (key) => /(^|\/)(done|terminated|truncated)$/.test(key.name);
  const actions = plottable.filter((key) => key.role === "action");
  const observations = plottable.filter(
    (key) =>
      key.role === "observation" &&
      !key.isResult &&
      key.kind !== "flag" &&
      keys.get(`next/${key.name}`)?.role !== "term",
  );
  const onePlotEach = (list, most) => list.slice(0, most).map((key) => [key]);
  const terms = plottable.filter((key) => key.role === "term" && key.kind === "number");
  const vectorTerms = terms.filter((key) => sizeOf(key) > 1);
  const others = plottable.filter(
    (key) => key.role === "other" && key.kind !== "flag" && !key.name.startsWith("collector/"),
  );
  const isNestedEnding = (key) => isEnding(key) && key.name.split("/").length > 2;
  return [
    plottable.filter((key) => key.role === "reward"),
    terms.filter((key) => sizeOf(key) === 1),
    actions.filter(isChoice),
    actions.filter((key) => !isChoice(key)),
    ...onePlotEach(vectorTerms, MOST_OTHERS),
    ...onePlotEach(others, MOST_OTHERS),
    ...onePlotEach(observations, MOST_OBSERVATIONS),
    plottable.filter((key) => key.kind === "flag" && key.isResult && !isNestedEnding(key) && key.name !== "next/done"),
  ]
    .filter((list) => list.length)
    .map((list) => list.map(({ name }) => ({ name })));
}

/** Returns the parts with an entry added, or removed if it was there. Without `entry`, it toggles the whole key. */
export function toggled(parts, key, entry, keys) {
  const oldPart = parts.find((part) => part.name === key.name);
  const oldEntries = oldPart ? entriesOf(oldPart, keys) : [];
  const changed = oldEntries.includes(entry)
    ? oldEntries.filter((other) => other !== entry)
    : [...oldEntries, entry].sort((a, b) => a - b);
  const entries = entry !== undefined ? changed : oldPart && !oldPart.entries ? [] : undefined;
  const part = { name: key.name, entries: entries?.length === entryCount(key) ? undefined : entries };
  return (oldPart ? parts.map((other) => (other === oldPart ? part : other)) : [...parts, part]).filter(
    (other) => other.entries?.length !== 0,
  );
}
