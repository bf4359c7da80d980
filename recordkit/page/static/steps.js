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

function concatenated(first, second) {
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
    // An action's result, such as its reward, is plotted at the step that the action reached.
    this.reached = this.numbers.map((step) => step + 1);
  }

  /** The position of the latest stored step that is not after this one. */
  positionOf(step) {
    return indexAt(this.withEnd, step);
  }

  /** Loads entries [first, last) of rows [start, stop), through a cache that drops the least recently used first. */
  rectangle(key, start, stop, first, last) {
    const name = JSON.stringify([key.name, start, stop, first, last]);
    let cached = this.loaded.get(name);
    if (!cached) {
      const load =
        key.kind === "text" ? this.source.texts(key, start, stop) : this.source.numbers(key, start, stop, first, last);
      cached = { load, bytes: (stop - start) * (last - first) * 8 };
      load.catch(() => this.forget(name));
    }
    this.forget(name);
    this.loaded.set(name, cached);
    this.bytes += cached.bytes;
    while (this.bytes > KEPT_BYTES && this.loaded.size > 1) this.forget(this.loaded.keys().next().value);
    return cached.load;
  }

  forget(name) {
    this.bytes -= this.loaded.get(name)?.bytes ?? 0;
    this.loaded.delete(name);
  }

  /** Loads entries [first, last) of every step, with the steps as `x`. An observation includes the terminal one. */
  async track(key, first, last) {
    const result = this.keys.get(`next/${key.name}`);
    const hasEnd =
      key.role === "observation" && this.count > 0 && result?.type === key.type && `${result.shape}` === `${key.shape}`;
    const [stored, end] = await Promise.all([
      this.rectangle(key, 0, this.count, first, last),
      hasEnd && this.rectangle(result, this.count - 1, this.count, first, last),
    ]);
    const values = hasEnd ? concatenated(stored.values, end.values) : stored.values;
    const plain = typeof values[0] === "bigint" ? Float64Array.from(values, Number) : values;
    if (!hasEnd) return { ...stored, values: plain, x: key.isResult ? this.reached : this.numbers };
    return { values: plain, present: concatenated(stored.present, end.present), width: stored.width, x: this.withEnd };
  }

  /**
   * Loads entries [first, last) of one row, and prefetches the `later` rows. Returns null if the row lacks the key.
   * 64-bit integers come as BigInts.
   */
  async at(key, row, first, last, later = []) {
    const size = key.kind === "text" ? BLOCK_TEXTS : Math.max(Math.floor(BLOCK_VALUES / Math.max(last - first, 1)), 1);
    const block = (number) =>
      this.rectangle(key, number * size, Math.min((number + 1) * size, this.count), first, last);
    const loading = block(Math.floor(row / size));
    const laterRows = later.filter((laterRow) => laterRow < this.count);
    for (const number of new Set(laterRows.map((laterRow) => Math.floor(laterRow / size)))) block(number);
    const [rectangle, index] = [await loading, row % size];
    if (key.kind === "text") return rectangle[index];
    const { values, present, width } = rectangle;
    return present?.[index] === 0 ? null : values.subarray(index * width, (index + 1) * width);
  }
}
