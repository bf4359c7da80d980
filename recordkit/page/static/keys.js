// Names the entries of a key, and reads them, from the description that the server gives of it.
import { number } from "./numbers.js";

export const sizeOf = (key) => key.shape.reduce((product, side) => product * side, 1);
export const isChoice = (key) => key.kind === "choice" || key.kind === "one-hot";

/** How many stored numbers make one entry: several for a one-hot choice, and otherwise one. */
export const widthOf = (key) => (key.kind === "one-hot" ? key.shape.at(-1) : 1);

/** The shape of a key's entries, in which a one-hot choice counts as one. */
export const entryShape = (key) => (key.kind === "one-hot" ? key.shape.slice(0, -1) : key.shape);
export const entryCount = (key) => sizeOf(key) / widthOf(key);

/** Names an entry by its agent and dimension, or by indices where those have no names. A scalar's name is empty. */
export function entryName(key, entry, { withAgent = true } = {}) {
  const [shape, parts] = [entryShape(key), []];
  for (let axis = shape.length - 1; axis >= 0; entry = Math.floor(entry / shape[axis--])) {
    const index = entry % shape[axis];
    if (axis === 0 && key.rows) parts.unshift(withAgent ? key.rows[index] : "");
    else if (axis === shape.length - 1 && key.names && !isChoice(key)) parts.unshift(String(key.names[index]));
    else if (shape[axis] > 1) parts.unshift(String(index));
  }
  return parts.filter(Boolean).join(", ");
}

export function fullName(key, entry) {
  const name = entryName(key, entry);
  return name ? `${key.name}[${name}]` : key.name;
}

/** Reads the entry that begins at `offset`. A one-hot choice gives its index, or NaN unless exactly one number is 1. */
export function entryValue(key, values, offset) {
  const value = values[offset];
  // An integer stays a BigInt only where a number would lose its last digits.
  if (key.kind !== "one-hot")
    return typeof value === "bigint" && !Number.isSafeInteger(Number(value)) ? value : Number(value);
  const oneHot = Array.from(values.subarray(offset, offset + widthOf(key)), Number);
  return oneHot.indexOf(1) >= 0 && oneHot.indexOf(1) === oneHot.lastIndexOf(1) ? oneHot.indexOf(1) : NaN;
}

export function entryText(key, value, digits) {
  if (typeof value === "bigint") return value.toLocaleString("en");
  if (key.kind === "flag") return value ? "true" : "false";
  if (key.kind === "one-hot" && Number.isNaN(value)) return "not one-hot";
  const meaning = isChoice(key)
    ? key.names?.[value - (key.kind === "choice" && Number.isInteger(key.start) ? key.start : 0)]
    : undefined;
  return meaning === undefined ? number(value, digits) : `${value} ${meaning}`;
}
