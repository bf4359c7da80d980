// Holds the values of an episode that have been loaded.
//
// A source has `about`, `numbers(key, start, stop, first, last)`, which gives a rectangle of steps by
// entries, `texts(key, start, stop)` and `film(camera)`. It reads from the server or from an export.
import { indexAt } from "./numbers.js";

const TYPES = {
  uint8: Uint8Array,
  float32: Float32Array,
  float64: Float64Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
};
const [BLOCK_VALUES, BLOCK_TEXTS, KEPT_BYTES] = [1 << 17, 1024, 1 << 28];
// Each step's reward over all agents, and the return after it. It has no name, and no step lacks it.
export const TOTALS = { name: null, type: "float64", shape: [2] };

/** Reads a rectangle from bytes, and says where the next one starts. */
export function readRectangle(buffer, offset, key, count, width) {
  const values = new TYPES[key.type](buffer, offset, count * width);
  const present = key === TOTALS ? null : new Uint8Array(buffer, offset + values.byteLength, count);
  return { values, present, width, end: offset + Math.ceil((values.byteLength + (present?.length ?? 0)) / 8) * 8 };
}

function joined(first, second) {
  const both = new first.constructor(first.length + second.length);
  both.set(first);
  both.set(second, first.length);
  return both;
}

export class Steps {
  constructor(source) {
    const { count, steps, firstStep, described, shift = 0 } = source.about;
    this.source = source;
    this.count = count;
    this.shift = shift;
    this.loaded = new Map();
    this.bytes = 0;
    this.keys = new Map(described.map((key) => [key.name, key]));
    // The number of each stored step, and then that of the end. A `shift` aligns them with another episode's.
    this.withEnd = new Float64Array(count + 1).map((_, index) => (steps?.[index] ?? firstStep + index) + shift);
    this.numbers = this.withEnd.subarray(0, count);
    // What an action led to belongs to the step that it reached.
    this.reached = this.numbers.map((step) => step + 1);
  }

  /** The position of the latest stored step that is not after this one. */
  positionOf(step) {
    return indexAt(this.withEnd, step);
  }

  /** Some entries of some steps. What was used longest ago is dropped first. */
  rectangle(key, start, stop, first, last) {
    const name = JSON.stringify([key.name, start, stop, first, last]);
    let found = this.loaded.get(name);
    if (!found) {
      const load =
        key.kind === "text" ? this.source.texts(key, start, stop) : this.source.numbers(key, start, stop, first, last);
      found = { load, bytes: (stop - start) * (last - first) * 8 };
      load.catch(() => this.forget(name));
    }
    this.forget(name);
    this.loaded.set(name, found);
    this.bytes += found.bytes;
    while (this.bytes > KEPT_BYTES && this.loaded.size > 1) this.forget(this.loaded.keys().next().value);
    return found.load;
  }

  forget(name) {
    this.bytes -= this.loaded.get(name)?.bytes ?? 0;
    this.loaded.delete(name);
  }

  /** Some entries of every step, with the steps as `x`. An observation goes on to the one that ended the episode. */
  async track(key, first, last) {
    const result = this.keys.get(`next/${key.name}`);
    const hasEnd =
      key.role === "observation" && this.count > 0 && result?.type === key.type && `${result.shape}` === `${key.shape}`;
    const [own, end] = await Promise.all([
      this.rectangle(key, 0, this.count, first, last),
      hasEnd && this.rectangle(result, this.count - 1, this.count, first, last),
    ]);
    const values = hasEnd ? joined(own.values, end.values) : own.values;
    const plain = typeof values[0] === "bigint" ? Float64Array.from(values, Number) : values;
    if (!hasEnd) return { ...own, values: plain, x: key.isResult ? this.reached : this.numbers };
    return { values: plain, present: joined(own.present, end.present), width: own.width, x: this.withEnd };
  }

  /** Some entries of one step, or null if it lacks the key. Those of 64-bit integers are BigInts. `later` steps are loaded ahead. */
  async at(key, row, first, last, later = []) {
    const size = key.kind === "text" ? BLOCK_TEXTS : Math.max(Math.floor(BLOCK_VALUES / Math.max(last - first, 1)), 1);
    const block = (number) =>
      this.rectangle(key, number * size, Math.min((number + 1) * size, this.count), first, last);
    const loading = block(Math.floor(row / size));
    for (const number of new Set(later.filter((each) => each < this.count).map((each) => Math.floor(each / size))))
      block(number);
    const [found, index] = [await loading, row % size];
    if (key.kind === "text") return found[index];
    return found.present?.[index] === 0 ? null : found.values.subarray(index * found.width, (index + 1) * found.width);
  }
}
