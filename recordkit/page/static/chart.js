// A chart's frame: its axes, its cursor, zooming and hovering. A layer draws what is inside.
//
// A layer has `height`, `draw(context, view)`, which returns the labels of the y axis as [pixel, text], and
// `tip(step, down, view)`, which returns the tooltip's `step` and `rows`. `down` is the pointer's distance in pixels
// from the top of the canvas. `view` has the visible steps from `low` to `high`, the canvas's `width` and `height`,
// and `x(step)`, which gives a step's pixel.
import { box, clamp, el, fill, styled, swatch } from "./common.js";
import { shortener } from "./names.js";
import { currentState, remember } from "./navigation.js";
import { number, ticks } from "./numbers.js";

const [RIGHT, TOP, BOTTOM] = [14, 6, 20];
const [CHARACTER_PIXELS, DRAG_PIXELS, DOUBLE_CLICK_MILLISECONDS] = [6.6, 5, 400];
export const HINT = "Drag to zoom, Shift-drag to pan, double-click to zoom out";

/** The range of steps that several charts show together. `zoom` is null while they show every step. */
export class Axis {
  /** `name` is the URL parameter that holds the zoom. */
  constructor({ name, onZoom = () => {} }) {
    this.name = name;
    this.onZoom = onZoom;
    this.charts = new Set();
    this.whole = [0, 1];
    this.cursor = null;
    this.zoom = this.zoomInUrl();
  }

  zoomInUrl() {
    const [low, high] = (currentState()[this.name] ?? "").split("~").map(Number);
    return high > low && Number.isFinite(high - low) ? [low, high] : null;
  }

  followUrl() {
    if (!this.urlTimer && String(this.zoomInUrl()) !== String(this.zoom)) this.show(this.zoomInUrl());
  }

  show(zoom) {
    this.zoom = zoom;
    for (const chart of this.charts) chart.redraw();
    this.onZoom();
  }

  /** Writes the zoom to the URL after a pause. Browsers limit how often the URL may change, and a drag zooms often. */
  rememberSoon() {
    const page = () => [currentState().view, currentState().id].join();
    const pageBefore = page();
    clearTimeout(this.urlTimer);
    this.urlTimer = setTimeout(() => {
      this.urlTimer = null;
      if (page() === pageBefore) remember({ [this.name]: this.zoom?.join("~") });
    }, 100);
  }

  get range() {
    const [low, high] = this.zoom ?? this.whole;
    return high > low ? [low, high] : [low - 1, high + 1];
  }

  zoomTo(range) {
    const [first, last] = this.whole;
    const width = range && Math.max(range[1] - range[0], 2);
    const low = range && clamp(range[0], first, last - width);
    this.show(range && width < last - first ? [low, low + width] : null);
    this.rememberSoon();
  }

  /** If the cursor leaves the zoomed range, the range pans to follow it. */
  moveCursor(step) {
    const [low, high] = this.range;
    const hasMoved = step !== this.cursor;
    this.cursor = step;
    if (this.zoom && hasMoved && (step < low || step > high))
      this.zoomTo([step - (high - low) / 10, step + (high - low) * 0.9]);
    for (const chart of this.charts) chart.placeCursor();
  }
}

export class Chart {
  /** `onPick(step, down, view)` is called for a click. `left` is the minimum width of the y axis, in pixels. */
  constructor(axis, { label, onPick = null, left = 44 }) {
    this.axis = axis;
    this.onPick = onPick;
    this.minLeft = left;
    this.left = left;
    this.layer = null;
    this.marks = [];
    this.needsDraw = false;
    this.canvas = el("canvas", { role: "img", ariaLabel: label });
    this.labels = box("labels");
    this.cursor = box("cursor");
    this.guide = box("guide");
    this.selection = box("selection");
    this.tip = box("tip");

    this.cursor.hidden = this.guide.hidden = this.selection.hidden = this.tip.hidden = true;
    this.node = box("chart", this.labels, this.canvas, this.cursor, this.guide, this.selection, this.tip);
    this.resizeObserver = new ResizeObserver(() => this.node.clientWidth !== this.width && this.draw());
    this.resizeObserver.observe(this.node);
    this.onTheme = () => this.redraw();
    addEventListener("themechange", this.onTheme);
    axis.charts.add(this);
    this.listen();
  }

  /** Each mark has a `step`, a `className` and a `title`. */
  show(layer, marks = []) {
    this.layer = layer;
    this.marks = marks;
    this.node.style.height = `${layer.height + TOP + BOTTOM}px`;
    this.redraw();
    return this;
  }

  close() {
    this.resizeObserver.disconnect();
    removeEventListener("themechange", this.onTheme);
    this.axis.charts.delete(this);
  }

  redraw() {
    if (!this.needsDraw) requestAnimationFrame(() => this.needsDraw && this.draw());
    this.needsDraw = true;
  }

  draw() {
    this.needsDraw = false;
    this.width = this.node.clientWidth;
    if (!this.layer || !this.width) return;
    const [[low, high], { height }, scale] = [this.axis.range, this.layer, devicePixelRatio];
    const width = Math.max(this.width - this.left - RIGHT, 20);
    this.view = { low, high, width, height, x: (step) => ((step - low) / (high - low)) * width };
    Object.assign(this.canvas, { width: Math.round(width * scale), height: Math.round(height * scale) });
    styled(this.canvas, { left: `${this.left}px`, top: `${TOP}px`, width: `${width}px`, height: `${height}px` });
    const context = this.canvas.getContext("2d");
    context.scale(scale, scale);
    const sideLabels = this.layer.draw(context, this.view);
    // A number is never cut short: the axis makes room for it.
    const longest = this.layer.hasNames ? 0 : Math.max(0, ...sideLabels.map(([, text]) => text.length));
    const left = Math.max(this.minLeft, Math.ceil(longest * CHARACTER_PIXELS) + 8);
    if (left !== this.left) {
      this.left = left;
      return this.draw();
    }
    const short = shortener(
      sideLabels.map(([, text]) => text),
      Math.floor((left - 6) / CHARACTER_PIXELS),
    );
    fill(
      this.labels,
      sideLabels.map(([pixel, text]) => this.sideLabel(pixel, text, short(text))),
      this.stepLabels(),
      this.markNodes(),
    );
    this.placeCursor();
    this.node.dataset.range = `${low} ${high}`;
  }

  sideLabel(pixel, text, short) {
    const top = `${TOP + pixel}px`;
    const label = styled(el("span", { className: "y", title: text }, short), { top, width: `${this.left - 6}px` });
    return [
      label,
      !this.layer.hasNames && styled(box("grid"), { top, left: `${this.left}px`, width: `${this.view.width}px` }),
    ];
  }

  stepLabels() {
    const { low, high, width, x } = this.view;
    const room = Math.max(64, number(Math.round(high)).length * CHARACTER_PIXELS + 16);
    const fits = ([step, text]) => x(step) + (text.length * CHARACTER_PIXELS) / 2 <= width + RIGHT;
    const label = ([step, text]) => styled(el("span", { className: "x" }, text), { left: `${this.left + x(step)}px` });
    return ticks(low, high, Math.max(width / room, 2), true)
      .filter(fits)
      .map(label);
  }

  /** The elements of the visible marks. Where marks of one kind would overlap, only the first is drawn. */
  markNodes() {
    const byPixel = new Map();
    for (const mark of this.marks.toReversed()) {
      if (mark.step >= this.view.low && mark.step <= this.view.high)
        byPixel.set(`${mark.className} ${Math.round(this.view.x(mark.step) / 2)}`, mark);
    }
    return [...byPixel.values()].map(({ step, className, title }) => this.place(el("div", { className, title }), step));
  }

  place(node, step) {
    node.hidden = step === null || !this.view || step < this.view.low || step > this.view.high;
    return node.hidden ? node : styled(node, { left: `${this.left + this.view.x(step)}px` });
  }

  placeCursor() {
    this.place(this.cursor, this.axis.cursor).dataset.at = this.axis.cursor;
  }

  /** Where an event is: the step, and the pixels from the left and the top of the canvas. */
  locate(event) {
    const [bounds, { low, high, width }] = [this.canvas.getBoundingClientRect(), this.view];
    const across = clamp(event.clientX - bounds.left, 0, width);
    return { step: low + (across / width) * (high - low), across, down: event.clientY - bounds.top };
  }

  hover(event) {
    const { step, across, down } = this.locate(event);
    const tip = this.layer.tip(step, down, this.view);
    for (const chart of this.axis.charts) chart.place(chart.guide, tip?.step ?? null);
    this.tip.hidden = !tip;
    if (!tip) return;
    const near = this.marks.filter((mark) => Math.abs(this.view.x(mark.step) - across) <= 3).slice(0, 3);
    const row = ({ colour, label, text, detail }) =>
      box("row", colour && swatch(colour), el("span", {}, label), el("b", {}, text), detail && el("small", {}, detail));
    const title = tip.title ?? `step ${number(Math.round(tip.step))}`;
    fill(
      this.tip,
      title && box("muted", title),
      tip.rows.map(row),
      near.map((mark) => box("alarm", mark.title)),
    );
    const { offsetWidth, offsetHeight } = this.tip;
    const left = event.clientX + 14 + offsetWidth > innerWidth ? event.clientX - 14 - offsetWidth : event.clientX + 14;
    styled(this.tip, {
      left: `${Math.max(left, 0)}px`,
      top: `${clamp(event.clientY - offsetHeight / 2, 0, innerHeight - offsetHeight)}px`,
    });
  }

  listen() {
    const { node, axis } = this;
    let [drag, pickTimer] = [null, undefined];
    const endDrag = () => {
      drag = null;
      this.selection.hidden = true;
    };
    node.onpointerdown = (event) => {
      if (!this.view || event.button) return;
      drag = { ...this.locate(event), range: axis.range, pans: event.shiftKey, hasMoved: false };
      node.setPointerCapture(event.pointerId);
    };
    node.onpointermove = (event) => {
      if (!this.view) return;
      if (!drag) return this.hover(event);
      const { across } = this.locate(event);
      drag.hasMoved ||= Math.abs(across - drag.across) > DRAG_PIXELS;
      const shift = ((drag.across - across) / this.view.width) * (drag.range[1] - drag.range[0]);
      if (drag.hasMoved && drag.pans) axis.zoomTo(drag.range.map((bound) => bound + shift));
      this.selection.hidden = !drag.hasMoved || drag.pans;
      styled(this.selection, {
        left: `${this.left + Math.min(across, drag.across)}px`,
        width: `${Math.abs(across - drag.across)}px`,
      });
    };
    node.onpointerup = (event) => {
      if (!drag) return;
      const { step, down } = this.locate(event);
      // A click on a zoomed chart may be the first half of a double click, which only zooms out.
      const pick = () => this.onPick?.(step, down, this.view);
      clearTimeout(pickTimer);
      if (!drag.hasMoved && axis.zoom) pickTimer = setTimeout(pick, DOUBLE_CLICK_MILLISECONDS);
      else if (!drag.hasMoved) pick();
      else if (!drag.pans) axis.zoomTo([Math.min(step, drag.step), Math.max(step, drag.step)]);
      endDrag();
    };
    node.onpointercancel = endDrag;
    node.onpointerleave = () => {
      this.tip.hidden = true;
      for (const chart of axis.charts) chart.guide.hidden = true;
    };
    node.ondblclick = () => {
      clearTimeout(pickTimer);
      axis.zoomTo(null);
    };
    node.addEventListener("wheel", (event) => this.view && this.onWheel(event), { passive: false });
  }

  /** Zooms on a pinch, which browsers report as Ctrl and the wheel, and pans sideways. Other scrolling is the page's. */
  onWheel(event) {
    const [[low, high], { step }] = [this.axis.range, this.locate(event)];
    if (event.ctrlKey) {
      const factor = Math.exp(clamp(event.deltaY, -50, 50) / 150);
      this.axis.zoomTo([step - (step - low) * factor, step + (high - step) * factor]);
    } else if (this.axis.zoom && Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      const shift = (event.deltaX / this.view.width) * (high - low);
      this.axis.zoomTo([low + shift, high + shift]);
    } else return;
    event.preventDefault();
  }
}
