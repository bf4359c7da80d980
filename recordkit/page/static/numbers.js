// Writes numbers, and chooses the ticks of an axis.

// JSON has no NaN or infinity, so the server sends them as text.
const NOT_FINITE = new Map([
  ["nan", NaN],
  ["inf", Infinity],
  ["-inf", -Infinity],
]);
export const asNumber = (value) => NOT_FINITE.get(value) ?? value;

export function number(value, digits = 5) {
  value = asNumber(value);
  if (typeof value !== "number") return String(value);
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-4)) return Number(value.toPrecision(digits)).toExponential();
  if (Number.isInteger(value) || size >= 10 ** digits) return (Math.round(value) || 0).toLocaleString("en");
  return String(Number(value.toPrecision(digits)));
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value, 4);

/** The shortest text that parses back to the same value in the dtype `type`. */
export function exact(value, type) {
  if (type !== "float32" || !Number.isFinite(value)) return String(value);
  for (let digits = 1; digits < 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return String(short);
  }
  return String(Number(value.toPrecision(9)));
}

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** About `count` round values between two bounds, as [value, label]. No two labels are alike. */
export function ticks(low, high, count, isInteger = false) {
  const rough = Math.max((high / 2 - low / 2) / (count / 2), isInteger ? 1 : 0);
  const power = Math.floor(Math.log10(rough));
  const stride = [1, 2, 5, 10].find((factor) => factor * 10 ** power >= rough) * 10 ** power;
  const first = Math.ceil(low / stride);
  const values = Array.from(
    { length: Math.min(Math.floor(high / stride) - first + 1, 50) || 0 },
    (_, index) => (first + index) * stride,
  );
  if (values.length < 2 && count < 12 && rough > Number(isInteger)) return ticks(low, high, count * 1.5, isInteger);
  const places = -Math.floor(Math.log10(stride) + 1e-9);
  const largest = Math.max(...values.map(Math.abs));
  return values.map((value) => [value, tickLabel(value, largest, places)]);
}

function tickLabel(value, largest, places) {
  if (value === 0) return "0";
  if (largest >= 1e12 || largest < 1e-4) {
    return value.toExponential(Math.min(Math.max(Math.floor(Math.log10(Math.abs(value)) + 1e-9) + places, 0), 17));
  }
  const [zeros, letter] = largest >= 1e9 ? [9, "G"] : largest >= 1e6 ? [6, "M"] : [3, "K"];
  if (largest >= 1e4 && places + zeros <= 2) return `${Number((value / 10 ** zeros).toFixed(2))}${letter}`;
  const digits = Math.min(Math.max(places, 0), 20);
  return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

export function logTicks(low, high, count) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  if (high / low < 8) return ticks(low, high, count);
  const [factors, stride] = [high / low < 300 ? [1, 3] : [1], Math.ceil((last - first) / (count + 1))];
  const values = [];
  for (let power = first; power <= last; power += stride)
    values.push(...factors.map((factor) => Number(`${factor}e${power}`)));
  return values
    .filter((value) => value >= low && value <= high)
    .map((value) => [value, value >= 1e6 ? value.toExponential() : number(value)]);
}

/** The index of the last number in a sorted array that is at most `value`, or 0 if there is none. */
export function indexAt(rising, value) {
  let [low, high] = [0, rising.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (rising[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

export function nearestIndex(rising, value) {
  const index = indexAt(rising, value);
  return rising[index + 1] - value < value - rising[index] ? index + 1 : index;
}
