// A chart's layer of lines, bands and dots, and their legend.
//
// A line has `label`, `colour`, ascending `x`, and `y`. It may also have:
// - `low` and `high`, the edges of a band, and `faint`, values to draw faintly behind it
// - `isDashed`, `isDots`, `isLevel` (a reference line, with no dots at its ends) and `isInteger` (for integer ticks)
// - `fadesFrom`, the step from which it is pale
// - for the tooltip, `title`, `text(index)`, and `detail(index, isNearest)`, which explains the number
import { box, button, clamp, fill, swatch } from "./common.js";
import { shortener } from "./names.js";
import { indexAt, logTicks, nearestIndex, number, ticks } from "./numbers.js";

const MOST_TIP_ROWS = 14;

export class Lines {
  constructor(lines, { height, isLog = false, hidden = new Set(), unit = "step" }) {
    this.all = lines;
    this.height = height;
    this.isLog = isLog;
    this.hidden = hidden;
    this.unit = unit;
  }

  get lines() {
    return this.all.filter((line) => !this.hidden.has(line.label) && line.x.length);
  }

  isDrawable(value) {
    return Number.isFinite(value) && (value > 0 || !this.isLog);
  }

  /** The range of the y axis, which fits the values in view. */
  bounds(view) {
    let [low, high] = [Infinity, -Infinity];
    for (const line of this.lines) {
      const [first, last] = inView(line, view);
      for (const values of [line.y, line.low, line.high].filter(Boolean)) {
        for (let index = first; index <= last; index++) {
          if (this.isDrawable(values[index]))
            [low, high] = [Math.min(low, values[index]), Math.max(high, values[index])];
        }
      }
    }
    if (low > high) return this.isLog ? [1, 10] : [0, 1];
    if (high - low > 1e-13 * Math.abs(high)) return [low, high];
    return this.isLog ? [low / 2, high * 2] : [low - (Math.abs(low) / 10 || 1), high + (Math.abs(low) / 10 || 1)];
  }

  draw(context, view) {
    const [low, high] = this.bounds(view);
    // Halved, so that the distance between the largest floats is finite.
    const scale = this.isLog ? Math.log : (value) => value / 2;
    const [bottom, span] = [scale(low), scale(high) - scale(low)];
    this.y = (value) =>
      this.isDrawable(value) ? view.height - 5 - ((scale(value) - bottom) / span) * (view.height - 10) : NaN;
    context.lineJoin = "round";
    const lines = this.lines;
    for (const line of lines) {
      context.strokeStyle = context.fillStyle = line.colour;
      context.globalAlpha = 0.16;
      if (line.low) this.band(context, view, line);
      if (line.faint) this.stroke(context, view, line, line.faint);
    }
    for (const line of lines) {
      context.strokeStyle = context.fillStyle = line.colour;
      context.globalAlpha = line.isDots ? 0.8 : 1;
      context.setLineDash(line.isDashed ? [5, 3] : []);
      if (line.isDots) for (const [index, step] of line.x.entries()) dot(context, view.x(step), this.y(line.y[index]));
      else this.strokeFading(context, view, line);
    }
    const count = Math.max(view.height / 36, 4);
    const isInteger = lines.length > 0 && lines.every((line) => line.isInteger);
    const labels = this.isLog ? logTicks(low, high, count) : ticks(low, high, count, isInteger);
    return labels.map(([value, text]) => [this.y(value), text]);
  }

  strokeFading(context, view, line) {
    const edge = clamp(view.x(line.fadesFrom ?? Infinity), 0, view.width);
    for (const [left, right, opacity] of [
      [0, edge, 1],
      [edge, view.width, 0.35],
    ]) {
      if (left === right) continue;
      context.save();
      context.beginPath();
      context.rect(left, 0, right - left, view.height);
      context.clip();
      context.globalAlpha = opacity;
      this.stroke(context, view, line, line.y);
      context.restore();
    }
  }

  /** Many points on one pixel are drawn as their lowest and highest, so that no spike is lost. */
  stroke(context, view, line, values) {
    const [first, last] = inView(line, view);
    const isDense = last - first > 2 * view.width;
    const hasFewPoints = last - first < 12 && !line.isLevel;
    const [path, dots] = [new Path2D(), []];
    let isJoined = false;
    for (let index = first; index <= last; index++) {
      const x = view.x(line.x[index]);
      let [top, bottom] = [this.y(values[index]), this.y(values[index])];
      if (Number.isNaN(top)) {
        isJoined = false;
        continue;
      }
      while (
        isDense &&
        index < last &&
        view.x(line.x[index + 1]) < Math.floor(x) + 1 &&
        this.isDrawable(values[index + 1])
      ) {
        const y = this.y(values[++index]);
        [top, bottom] = [Math.min(top, y), Math.max(bottom, y)];
      }
      const isIsolated = !isJoined && !this.isDrawable(values[index + 1]);
      if (hasFewPoints || isIsolated) dots.push([x, top]);
      path[isJoined ? "lineTo" : "moveTo"](x, top);
      if (bottom > top) path.lineTo(x, bottom);
      isJoined = true;
    }
    context.lineWidth = isDense ? 1 : 1.6;
    context.stroke(path);
    for (const [x, y] of dots) dot(context, x, y);
  }

  band(context, view, line) {
    const [first, last] = inView(line, view);
    const [upper, lower] = [[], []];
    for (let index = first; index <= last; index++) {
      const [x, top, bottom] = [view.x(line.x[index]), this.y(line.high[index]), this.y(line.low[index])];
      if (Number.isNaN(top)) continue;
      upper.push([x, top]);
      lower.push([x, Number.isNaN(bottom) ? view.height : bottom]);
    }
    context.beginPath();
    for (const [x, y] of [...upper, ...lower.reverse()]) context.lineTo(x, y);
    context.fill();
  }

  /** The line and the index of the dot that is under the pointer, if any. */
  dotAt(step, down, view) {
    let [closest, least] = [null, 14];
    for (const line of this.lines.filter((line) => line.isDots)) {
      line.x.forEach((x, index) => {
        const distance = Math.hypot(view.x(x) - view.x(step), this.y(line.y[index]) - down);
        if (distance < least) [closest, least] = [{ line, index }, distance];
      });
    }
    return closest;
  }

  tip(step, down, view) {
    const rowOf = (line, index, isNearest = true) => ({
      colour: line.colour,
      label: line.title ?? line.label,
      at: line.x[index],
      text: line.text?.(index) ?? number(line.y[index]),
      detail: line.detail?.(index, isNearest),
    });
    if (this.all.some((line) => line.isDots)) {
      const hit = this.dotAt(step, down, view);
      const row = hit && rowOf(hit.line, hit.index);
      return row && { step: row.at, title: `${this.unit} ${number(row.at)}`, rows: [row] };
    }
    const slack = (8 / view.width) * (view.high - view.low);
    const points = this.lines
      .filter((line) => step >= line.x[0] - slack - 0.5 && step <= line.x.at(-1) + slack + 1)
      .map((line) => ({ line, index: nearestIndex(line.x, step) }));
    const away = ({ line, index }) => Math.abs(this.y(line.y[index]) - down) || 0;
    const nearest = points.toSorted((a, b) => away(a) - away(b)).slice(0, MOST_TIP_ROWS);
    const rows = points
      .filter((point) => nearest.includes(point))
      .map((point) => rowOf(point.line, point.index, point === nearest[0]));
    const at = rows.map((row) => row.at).sort((a, b) => Math.abs(a - step) - Math.abs(b - step))[0];
    // The tooltip has a step as its heading only if all rows are of that step. Otherwise each row names its own.
    const isOneStep = rows.every((row) => row.at === at && !row.detail);
    const shown = rows.map((row) => (isOneStep ? row : { ...row, detail: row.detail ?? `step ${number(row.at)}` }));
    return rows.length ? { step: at, title: isOneStep ? undefined : "", rows: shown } : null;
  }
}

/** The first and last point in view, with one more at each side. */
function inView(line, view) {
  return [indexAt(line.x, view.low - 1e-9), Math.min(indexAt(line.x, view.high) + 1, line.x.length - 1)];
}

function dot(context, x, y) {
  context.beginPath();
  context.arc(x, y, 3, 0, 2 * Math.PI);
  context.fill();
}

/** A click hides a line or shows it again, and a double click shows it alone. */
export function legend(layer, chart, onChange) {
  const [node, { hidden }] = [box("legend"), layer];
  const entries = [...new Map(layer.all.map((line) => [line.label, line])).values()];
  const short = shortener(
    entries.map((line) => line.label),
    36,
  );
  const change = (labels) => {
    hidden.clear();
    for (const label of labels) hidden.add(label);
    for (const [index, line] of entries.entries()) node.children[index].ariaPressed = String(!hidden.has(line.label));
    chart.redraw();
    onChange();
  };
  const entry = ({ label, colour, isDashed }) => {
    const toggle = () =>
      change(hidden.has(label) ? [...hidden].filter((other) => other !== label) : [...hidden, label]);
    const ondblclick = () => change(entries.map((line) => line.label).filter((other) => other !== label));
    const mark = swatch(
      isDashed ? `repeating-linear-gradient(to right, ${colour} 0 4px, transparent 4px 6px)` : colour,
    );
    return button([mark, short(label)], toggle, {
      ariaPressed: !hidden.has(label),
      ondblclick,
      title: `${label}: click to hide, double-click to see it alone`,
    });
  };
  return fill(node, entries.map(entry));
}
