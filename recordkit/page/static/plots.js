// The plots of the player, which share their zoom and their cursor.
import { Axis, Chart, HINT } from "./chart.js";
import { colour, HEAT_GRADIENT } from "./colours.js";
import { arrange, box, button, clamp, el, fill, muted, problem, swatch } from "./common.js";
import { Heat } from "./heat.js";
import { entryCount, entryName, entryText, entryValue, fullName, isChoice, widthOf } from "./keys.js";
import { Lines, legend } from "./lines.js";
import { joined, lines, remember } from "./navigation.js";
import { number } from "./numbers.js";
import { picker } from "./picker.js";
import { defaultPlots, entriesOf, parsePlot, writePlot } from "./series.js";

// Lines are the default up to `FEW_LINES` series. A plot with too many series is split into pages.
const [FEW_LINES, PAGE_LINES, PAGE_ROWS, PAGE_VALUES] = [8, 32, 512, 1 << 22];
const [AXIS_PIXELS, MOST_MARKS] = [92, 500];
// The plots that the user chose last in each recording. Its other episodes open with the same plots.
const chosenBefore = new Map();

/** Some entries of a key, each as a row for `Heat`. */
async function loadRows(steps, key, entries) {
  const [width, first, last] = [widthOf(key), Math.min(...entries), Math.max(...entries) + 1];
  if ((last - first) * width * steps.count > 2 * PAGE_VALUES && entries.length > 1) {
    return (await Promise.all(entries.map((entry) => loadRows(steps, key, [entry])))).flat();
  }
  const { values, present, x, width: stride } = await steps.track(key, first * width, last * width);
  return entries.map((entry) => {
    const offset = (entry - first) * width;
    const at = (index) => entryValue(key, values, offset + index * stride);
    const source =
      width > 1 ? { values: x.map((_, index) => at(index)), offset: 0, stride: 1 } : { values, offset, stride };
    const text = (index) => (present[index] ? entryText(key, at(index)) : "missing");
    return {
      ...source,
      key,
      entry,
      present,
      at,
      text,
      x,
      title: fullName(key, entry),
      kind: isChoice(key) ? "choice" : key.kind,
    };
  });
}

class Plot {
  constructor(owner, parts) {
    this.owner = owner;
    this.parts = parts;
    this.page = 0;
    this.asLines = undefined;
    this.hidden = new Set();
    this.charts = [];
    this.heading = box("bar");
    this.pickerSlot = el("div");
    this.body = el("div");
    this.node = box("card plot", this.heading, this.pickerSlot, this.body);
  }

  choose(parts) {
    this.parts = parts;
    this.page = 0;
    this.owner.save();
    this.draw();
  }

  togglePicker() {
    const close = () => (this.parts.length ? fill(this.pickerSlot) : this.owner.remove(this));
    if (this.pickerSlot.firstChild) return close();
    fill(this.pickerSlot, picker(this.owner.keys, this, close))
      .querySelector("input")
      .focus();
  }

  async draw() {
    const { keys, sides } = this.owner;
    const series = this.parts.flatMap((part) => entriesOf(part, keys).map((entry) => [part.name, entry]));
    const isContinuous = this.parts.every(({ name }) => keys.get(name).kind !== "flag" && !isChoice(keys.get(name)));
    const asLines = this.asLines ?? (isContinuous && series.length <= FEW_LINES);
    const size = clamp(
      Math.floor(PAGE_VALUES / Math.max(...sides.map((side) => side.steps.count))),
      1,
      asLines ? PAGE_LINES : PAGE_ROWS,
    );
    const shown = series.slice(this.page * size, (this.page + 1) * size);
    this.drawHeading(asLines, series.length, size);
    const drawing = {};
    this.drawing = drawing;
    try {
      const rowsOf = async ({ steps }) => {
        const byKey = [...Map.groupBy(shown, ([name]) => name)].filter(([name]) => steps.keys.has(name));
        const load = ([name, pairs]) => {
          const entries = pairs.map(([, entry]) => entry).filter((entry) => entry < entryCount(steps.keys.get(name)));
          return entries.length ? loadRows(steps, steps.keys.get(name), entries) : [];
        };
        return (await Promise.all(byKey.map(load))).flat().map((row) => ({ ...row, label: this.labelOf(row) }));
      };
      const rows = await Promise.all(sides.map(rowsOf));
      if (drawing !== this.drawing) return;
      this.close();
      fill(this.body, !shown.length ? null : asLines ? this.asLineChart(rows, shown) : this.asHeatMaps(rows));
    } catch (error) {
      if (drawing === this.drawing) fill(this.body, problem(error.message));
    }
  }

  labelOf({ key, entry }) {
    if (this.parts.length === 1) return entryName(key, entry);
    const short = (name) => name.replace(/^next\//, "");
    const isAmbiguous = this.parts.filter(({ name }) => short(name) === short(key.name)).length > 1;
    return isAmbiguous ? fullName(key, entry) : short(fullName(key, entry));
  }

  drawHeading(asLines, count, size) {
    const { keys } = this.owner;
    const names = this.parts.map(({ name, entries }) =>
      entries?.length === 1 ? fullName(keys.get(name), entries[0]) : name,
    );
    const set = (changes) => {
      Object.assign(this, changes).draw();
      this.owner.saveLooks();
    };
    const turn = (label, ariaLabel, page) =>
      button(label, () => set({ page }), { className: "quiet", ariaLabel, disabled: page < 0 || page * size >= count });
    const place = muted(
      `${number(this.page * size)} to ${number(Math.min((this.page + 1) * size, count) - 1)} of ${number(count)}`,
    );
    const title = names.join(", ") || "A new plot";
    fill(
      this.heading,
      el("h3", { title }, title),
      count > size && [turn("‹", "Earlier series", this.page - 1), place, turn("›", "Later series", this.page + 1)],
      button(asLines ? "Heat map" : "Lines", () => set({ asLines: !asLines, page: 0 }), { className: "quiet" }),
      button("Series", () => this.togglePicker(), { className: "quiet", title: "Choose what this plot shows" }),
      button("✕", () => this.owner.remove(this), { className: "quiet", ariaLabel: `Remove ${title}` }),
    );
  }

  chart(layer, marks) {
    const onPick = (step) => this.owner.onSeek(step);
    const chart = new Chart(this.owner.axis, { onPick, left: AXIS_PIXELS, label: writePlot(this.parts) });
    this.charts.push(chart);
    return chart.show(layer, marks);
  }

  /** In a comparison, the second episode's lines are dashed. */
  asLineChart(rowsBySide, shown) {
    const marks = [];
    const drawnLines = rowsBySide.flatMap((rows, side) =>
      rows.map((row) => {
        const { letter } = this.owner.sides[side];
        const y = row.x.map((step, index) => {
          const value = row.present[index] ? row.at(index) : NaN;
          const isBad = row.present[index] && !Number.isFinite(value) && marks.length < MOST_MARKS;
          if (isBad)
            marks.push({
              step,
              className: "mark",
              title: `${row.title} is ${row.text(index)} at step ${number(step)}`,
            });
          return value;
        });
        const index =
          shown.length > 1 ? shown.findIndex(([name, entry]) => name === row.key.name && entry === row.entry) : side;
        const label = [letter, row.label].filter(Boolean).join(": ") || row.title;
        return {
          x: row.x,
          y,
          text: row.text,
          label,
          colour: colour(index),
          isDashed: side > 0,
          isInteger: row.kind === "choice" || row.kind === "flag",
        };
      }),
    );
    if (drawnLines.length < 2) this.hidden.clear();
    const layer = new Lines(drawnLines, { hidden: this.hidden, height: 84 });
    const chart = this.chart(layer, marks);
    return [chart.node, drawnLines.length > 1 && legend(layer, chart, () => this.owner.saveLooks())];
  }

  /** In a comparison, a series has one colour scale for both episodes. */
  asHeatMaps(rowsBySide) {
    const rows = rowsBySide.flatMap((sideRows, side) => {
      const { letter } = this.owner.sides[side];
      return sideRows.map((row) => ({
        ...row,
        label: [letter, row.label].filter(Boolean).join(": "),
        range: row.kind === "probabilities" ? { low: 0, high: 1 } : null,
      }));
    });
    // Few rows alternate between the episodes. Many are easier to compare as two blocks.
    const order = rows.length <= 2 * PAGE_LINES && rowsBySide.flat().map((row) => row.title);
    if (order) rows.sort((a, b) => order.indexOf(a.title) - order.indexOf(b.title));
    const layer = new Heat(rows, 210 * rowsBySide.length);
    if (rowsBySide.length > 1) layer.shareScales();
    const choices = new Map();
    for (const row of rows.filter((row) => row.kind === "choice")) {
      for (const index of row.x.keys())
        if (choices.size < 64 && row.present[index] && !choices.has(row.at(index)))
          choices.set(row.at(index), row.text(index));
    }
    const named = [...choices].filter(([value]) => !Number.isNaN(value)).sort(([a], [b]) => a - b);
    const isContinuous = rows.some((row) => row.kind !== "choice" && row.kind !== "flag");
    const scale =
      isContinuous &&
      el(
        "span",
        {},
        "low",
        swatch(HEAT_GRADIENT),
        rows.every((row) => row.kind === "probabilities") ? "high, from 0 to 1" : "high, each row on its own scale",
      );
    const swatches = named.map(([value, text]) => el("span", {}, swatch(colour(value & 255)), text));
    return rows.length > 0 && [this.chart(layer).node, box("legend key", swatches, scale)];
  }

  close() {
    for (const chart of this.charts.splice(0)) chart.close();
  }
}

export class Plots {
  constructor(state, onSeek) {
    this.onSeek = onSeek;
    this.rec = state.rec;
    this.plotTexts = lines(state.keys) ?? chosenBefore.get(state.rec);
    this.plots = null;
    this.looks = lines(state.looks) ?? [];
    const zoomOut = button("Zoom out", () => this.axis.zoomTo(null), { hidden: true });
    const hint = el("span", { className: "muted hint", title: HINT }, HINT);
    this.axis = new Axis({ name: "zoom", onZoom: () => (zoomOut.hidden = !this.axis.zoom) });
    zoomOut.hidden = !this.axis.zoom;
    this.list = box("stack");
    const addPlot = button("Add a plot", () => this.prepend([]).togglePicker());
    this.node = box("plots", box("bar", addPlot, zoomOut, hint), this.list);
  }

  async show(sides, whole) {
    this.sides = sides;
    this.keys = new Map(sides.toReversed().flatMap((side) => [...side.steps.keys]));
    this.axis.whole = whole;
    if (!this.plots) {
      const chosen = this.plotTexts?.map((text) => parsePlot(text, this.keys)).filter((parts) => parts.length);
      this.plots = (chosen ?? defaultPlots(this.keys)).map((parts) => new Plot(this, parts));
      for (const line of this.looks) {
        const [index, kind, page, ...hidden] = line.split("\t");
        Object.assign(this.plots[index] ?? {}, {
          asLines: { lines: true, heat: false }[kind],
          page: Number(page) || 0,
          hidden: new Set(hidden),
        });
      }
    }
    arrange(
      this.list,
      this.plots.map((plot) => plot.node),
    );
    await Promise.all(this.plots.map((plot) => plot.draw()));
  }

  /** Adds a plot at the top, where the user sees it without scrolling. */
  prepend(parts) {
    const plot = new Plot(this, parts);
    this.plots.unshift(plot);
    this.list.prepend(plot.node);
    this.node.scrollTop = 0;
    plot.choose(parts);
    return plot;
  }

  /** Plots one entry, unless it has a plot of its own already. */
  add(key, entry) {
    const parts = [{ name: key.name, entries: entryCount(key) > 1 ? [entry] : undefined }];
    const plot = this.plots.find((plot) => writePlot(plot.parts) === writePlot(parts)) ?? this.prepend(parts);
    plot.node.scrollIntoView({ block: "nearest" });
  }

  remove(plot) {
    this.plots = this.plots.filter((other) => other !== plot);
    plot.close();
    plot.node.remove();
    this.save();
  }

  save() {
    this.plotTexts = this.plots.map((plot) => writePlot(plot.parts)).filter(Boolean);
    chosenBefore.set(this.rec, this.plotTexts);
    remember({ view: "episode", keys: joined(this.plotTexts) });
    this.saveLooks();
  }

  /** The URL has a line for each plot whose kind, page or hidden lines the user has chosen. */
  saveLooks() {
    const line = ({ asLines, page, hidden }, index) =>
      (asLines !== undefined || page || hidden.size) &&
      [index, { true: "lines", false: "heat" }[asLines], page, ...hidden].join("\t");
    remember({ view: "episode", looks: this.plots.map(line).filter(Boolean).join("\n") });
  }

  close() {
    for (const plot of this.plots ?? []) {
      plot.drawing = null;
      plot.close();
    }
  }
}
