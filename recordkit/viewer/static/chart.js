// A small SVG chart: lines, clickable dots, marks and a cursor.
import { box, el, fill, number } from "./common.js";

// Okabe-Ito, which stays distinct under colour blindness. Dashes tell the rest apart.
const COLOURS = ["var(--accent)", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#8c8c8c"];
const MARGIN = { left: 52, right: 20, top: 8, bottom: 22 };
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, ...children);
}

function extent(values) {
  const finite = values.filter(Number.isFinite);
  if (!finite.length) return [0, 1];
  const [low, high] = [finite.reduce((a, b) => Math.min(a, b)), finite.reduce((a, b) => Math.max(a, b))];
  const slack = Math.max(1, Math.abs(low) / 10);
  return high - low > Math.abs(high) * 1e-9 ? [low, high] : [low - slack, high + slack];
}

function ticks([low, high], count, smallest = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / count));
  const step = Math.max([1, 2, 5, 10].find((each) => each * power * count >= high - low) * power, smallest);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step + 0);
}

function label(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return value.toExponential(1);
  return size >= 1e4 ? compact.format(value) : number(Number(value.toPrecision(6)));
}

/** `lines` are {label, points, colour, isDashed}; `dots` are {x, y, title, open}. */
export function chart({ lines = [], dots = [], marks = [], restarts = [], height = 150, length, onSeek }) {
  const all = [...lines.flatMap((line) => line.points), ...dots.map((dot) => [dot.x, dot.y])];
  const xs = length === undefined ? extent(all.map((point) => point[0])) : [0, Math.max(length, 1)];
  const ys = extent(all.map((point) => point[1]));
  const looks = lines.map((line, index) => ({
    colour: COLOURS[(line.colour ?? index) % COLOURS.length],
    isDashed: line.isDashed ?? index >= COLOURS.length,
  }));
  const bottom = height - MARGIN.bottom;
  const cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: bottom });
  const area = svg("svg", { width: "100%", height });
  let [width, position] = [0, 0];
  const x = (value) => MARGIN.left + ((value - xs[0]) / (xs[1] - xs[0])) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => bottom - 4 - ((value - ys[0]) / (ys[1] - ys[0])) * (bottom - 8 - MARGIN.top);

  function path(points) {
    // A non-finite value breaks the line, and "h0" shows a point that has no neighbour.
    return points
      .map(([at, value], i) => {
        if (!Number.isFinite(value)) return "";
        const place = `${x(at).toFixed(1)} ${y(value).toFixed(1)}`;
        return Number.isFinite(points[i - 1]?.[1]) ? `L${place}` : `M${place}h0.5`;
      })
      .join("");
  }

  function dot({ x: at, y: value, title, open }) {
    const isFinite = Number.isFinite(value);
    const place = { cx: x(at), cy: isFinite ? y(value) : bottom, r: dots.length > 150 ? 2.5 : 4 };
    const node = svg("circle", { ...place, class: isFinite ? "" : "alarm" }, svg("title", {}, title));
    node.onclick = open;
    return node;
  }

  function draw() {
    width = root.clientWidth;
    if (!width) return;
    fill(
      area,
      ticks(ys, height / 28).flatMap((value) => [
        svg("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
        svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
      ]),
      ticks(xs, width / 90, 1).map((at) => svg("text", { x: x(at), y: height - 6, "text-anchor": "middle" }, label(at))),
      marks.map((at) => svg("line", { class: "mark", x1: x(at), x2: x(at), y1: MARGIN.top, y2: bottom })),
      restarts
        .filter((at) => xs[0] <= at && at <= xs[1])
        .map((at) => svg("line", { class: "restart", x1: x(at), x2: x(at), y1: MARGIN.top, y2: bottom }, svg("title", {}, `Restarted at step ${number(at)}`))),
      dots.map(dot),
      lines.map((line, i) =>
        svg("path", { d: path(line.points), stroke: looks[i].colour, "stroke-dasharray": looks[i].isDashed ? "4 4" : "" }),
      ),
      onSeek && cursor,
    );
    root.moveCursor(position);
  }

  const legend = lines.map((line, index) => {
    const swatch = el("i");
    Object.assign(swatch.style, { color: looks[index].colour, borderTopStyle: looks[index].isDashed ? "dashed" : "solid" });
    return line.label && el("span", {}, swatch, line.label);
  });
  const root = box("chart", area, box("legend", legend));
  root.moveCursor = (at) => {
    position = cursor.dataset.at = at;
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(at));
  };
  if (onSeek) {
    area.onpointerdown = area.onpointermove = (event) => {
      if (event.buttons !== 1) return;
      area.setPointerCapture(event.pointerId);
      const pixel = event.clientX - area.getBoundingClientRect().left;
      const under = (at) => Math.abs(x(at) - pixel) <= 3;
      let at = Math.round((pixel - x(0)) / (x(1) - x(0)));
      // Where a pixel holds many steps, go to the mark or the spike that was clicked.
      if (x(1) - x(0) < 2) {
        const height = event.clientY - area.getBoundingClientRect().top;
        const near = all.filter((point) => under(point[0]) && Number.isFinite(point[1]));
        near.sort((a, b) => Math.abs(y(a[1]) - height) - Math.abs(y(b[1]) - height));
        at = marks.find(under) ?? near[0]?.[0] ?? at;
      }
      onSeek(at);
    };
  }
  new ResizeObserver(draw).observe(root);
  return root;
}
