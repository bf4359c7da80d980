// A chart's layer with a row for each series: a heat map, lanes of flags, or strips of choices.
//
// A row has `label`, `kind`, ascending steps `x`, and `values`. Rows can share that array: a row's value at `x[i]` is
// `values[offset + i * stride]`. It may have `present`, a fixed `range`, and `text(index)` for the tooltip.
import { channels, colour, HEAT, NON_FINITE } from "./colours.js";
import { clamp, upTo } from "./common.js";
import { indexAt, number } from "./numbers.js";

const FLAG = channels(colour(0));
const CHOICES = upTo(256).map((index) => channels(colour(index)));
const [TALLEST_ROW, LABEL_PIXELS] = [16, 11];

export class Heat {
  hasNames = true;

  constructor(rows, room) {
    this.rows = rows;
    this.rowHeight = clamp(Math.floor(room / rows.length), 1, TALLEST_ROW);
    this.height = this.rowHeight * rows.length;
  }

  draw(context, view) {
    const width = Math.ceil(view.width);
    const image = new ImageData(width, this.rows.length);
    const spans = new Map();
    this.rows.forEach((row, index) => {
      if (!spans.has(row.x)) spans.set(row.x, pixelSpans(row.x, view, width));
      paintRow(row, spans.get(row.x), image.data.subarray(index * width * 4, (index + 1) * width * 4));
    });
    const small = new OffscreenCanvas(width, this.rows.length);
    small.getContext("2d").putImageData(image, 0, 0);
    context.imageSmoothingEnabled = false;
    context.drawImage(small, 0, 0, width, this.height);
    const isRoomy = this.rowHeight >= LABEL_PIXELS;
    for (const index of isRoomy ? this.rows.keys() : [])
      context.clearRect(0, (index + 1) * this.rowHeight - 1, width, 1);
    const stride = isRoomy ? 1 : Math.ceil((2 * LABEL_PIXELS) / this.rowHeight / 5) * 5;
    return this.rows
      .map((row, index) => [(index + 0.5) * this.rowHeight, row.label])
      .filter((_, index) => index % stride === 0);
  }

  /** Gives rows that have the same title one colour scale. */
  shareScales() {
    for (const rows of Map.groupBy(this.rows, (row) => row.title).values()) {
      const stats = rows.map(statistics);
      const range = {
        low: Math.min(...stats.map((rowStats) => rowStats.low)),
        high: Math.max(...stats.map((rowStats) => rowStats.high)),
      };
      for (const [index, row] of rows.entries()) row.statistics = { ...stats[index], ...range, ...row.range };
    }
  }

  rowAt(down) {
    return this.rows[clamp(Math.floor(down / this.rowHeight), 0, this.rows.length - 1)];
  }

  tip(step, down) {
    const row = this.rowAt(down);
    const index = indexAt(row.x, step + 0.5);
    if (!row.x.length || step > row.x.at(-1) + 1) return null;
    if (Math.abs(row.x[index] - step) > 1)
      return { step, rows: [{ label: row.title ?? row.label, text: "not stored" }] };
    const text =
      row.present?.[index] === 0
        ? "missing"
        : (row.text?.(index) ?? number(row.values[row.offset + index * row.stride]));
    return { step: row.x[index], rows: [{ label: row.title ?? row.label, text }] };
  }
}

/** For each pixel, the [start, stop) of the indices into `x` that fall on it. Steps that are not stored leave gaps. */
function pixelSpans(x, view, width) {
  const stepAt = (pixel) => view.low + (pixel / view.width) * (view.high - view.low) + 0.5;
  return upTo(width).map((pixel) => {
    const [from, to] = [stepAt(pixel), stepAt(pixel + 1)];
    const first = indexAt(x, from);
    return !x.length || to < x[0] ? [0, 0] : [x[first] + 1 <= from ? first + 1 : first, indexAt(x, to) + 1];
  });
}

function statistics({ values, offset, stride, present, x }) {
  let [low, high, sum, count] = [Infinity, -Infinity, 0, 0];
  for (let index = 0; index < x.length; index++) {
    const value = values[offset + index * stride];
    if (value - value !== 0 || present?.[index] === 0) continue;
    if (value < low) low = value;
    if (value > high) high = value;
    sum += value;
    count++;
  }
  return { low, high, mean: sum / count };
}

/** Where several values fall on one pixel, it shows a non-finite one, or else the one furthest from the mean. */
function paintRow(row, spans, pixels) {
  const { values, offset, stride, present, kind } = row;
  row.statistics ??= { ...statistics(row), ...row.range };
  const { low, high, mean } = row.statistics;
  const usual = kind === "flag" ? 0 : mean;
  for (let pixel = 0; pixel < spans.length; pixel++) {
    let shown = 0;
    let distance = -1;
    for (let index = spans[pixel][0]; index < spans[pixel][1]; index++) {
      if (present?.[index] === 0) continue;
      const value = values[offset + index * stride];
      const away = value - value !== 0 ? Infinity : kind === "choice" ? 0 : Math.abs(value - usual);
      if (away > distance) {
        shown = value;
        distance = away;
      }
    }
    if (distance < 0) continue;
    const level = high > low ? Math.floor(((shown - low) / (high - low)) * 255) || 0 : 128;
    const rgb = !Number.isFinite(shown)
      ? NON_FINITE
      : kind === "flag"
        ? FLAG
        : kind === "choice"
          ? CHOICES[shown & 255]
          : HEAT[clamp(level, 0, 255)];
    pixels[pixel * 4] = rgb[0];
    pixels[pixel * 4 + 1] = rgb[1];
    pixels[pixel * 4 + 2] = rgb[2];
    pixels[pixel * 4 + 3] = kind === "flag" && !shown ? 28 : 255;
  }
}
