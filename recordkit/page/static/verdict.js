// What a comparison of two evaluations found: its verdict, its checks and its pairs.
import { Axis, Chart } from "./chart.js";
import { colour } from "./colours.js";
import { box, el, fill, muted, note, problem, swatch, upTo } from "./common.js";
import { Lines } from "./lines.js";
import { go, link } from "./navigation.js";
import { asNumber, number, plural, signed } from "./numbers.js";

const [WORSE, BETTER, SAME, MEAN] = [colour(1), colour(0), "#98a1b0", colour(4)];
const MOST_ROWS = 100;

function headline({ verdict, names, on }) {
  const [a, b] = names.map((name) => el("b", {}, name));
  const word = el("span", { className: `verdict ${verdict}` }, verdict === "unclear" ? "no clear difference" : verdict);
  return el(
    "h2",
    {},
    verdict === "unclear" ? [b, " and ", a, " show ", word] : [b, " is ", word, " than ", a],
    muted(` in ${on}`),
  );
}

function figures({ rows: [headings, ...rows] }) {
  const row = (cells, tag) =>
    el(
      "tr",
      {},
      cells.map((cell, index) => el(tag, { className: index ? "" : "text" }, cell)),
    );
  const body = rows.map((cells) => row(cells, "td"));
  return box("scroll", el("table", { className: "figures" }, row(headings, "th"), body));
}

export class Verdict {
  chart = new Chart(new Axis({ name: "range" }), {
    label: "The difference in each pair",
    onPick: (step, down, view) => this.pick(step, down, view),
  });
  summary = box("card summary");
  plot = box("card plot");
  list = box("card scroll");
  node = box("answer", box("stack", this.summary, this.plot), this.list);

  /** `pairs` are those that can be opened, which in an export are only some. `stateOf(index)` is a pair's page. */
  show({ report, pairs, problems = [] }, stateOf) {
    this.stateOf = stateOf;
    fill(
      this.summary,
      headline(report),
      figures(report),
      el("p", {}, report.summary),
      problems.map(problem),
      report.checks.map(note),
    );
    this.plot.hidden = this.list.hidden = !pairs.length;
    if (!pairs.length) return;
    this.drawPlot(report, pairs);
    this.drawList(report, pairs);
  }

  /** Each pair is a dot, from the worst change to the best. */
  drawPlot({ differences, difference, interval, names, on }, pairs) {
    // Maps a dot's place to the index of its pair. Pairs with equal differences take their places in turn.
    this.pairAt = new Map();
    const nextPlace = new Map(differences.map((value, place) => [value, place]).reverse());
    pairs.forEach((pair, index) => {
      this.pairAt.set(nextPlace.get(pair.difference), index);
      nextPlace.set(pair.difference, nextPlace.get(pair.difference) + 1);
    });
    const dots = (label, hue, test) => {
      const places = upTo(differences.length).filter((place) => test(differences[place]));
      const detail = (index) => {
        const pair = pairs[this.pairAt.get(places[index])];
        return pair ? `from ${number(pair.valueA)} to ${number(pair.valueB)}` : "not in this file";
      };
      const y = places.map((place) => differences[place]);
      return {
        label,
        colour: hue,
        isDots: true,
        x: places.map((place) => place + 1),
        y,
        text: (index) => signed(y[index]),
        detail,
      };
    };
    const groups = [
      dots("worse", WORSE, (value) => value < 0),
      dots("the same", SAME, (value) => value === 0),
      dots("better", BETTER, (value) => value > 0),
    ];
    const x = [0.5 - differences.length / 50, differences.length * 1.02 + 0.5];
    const [y, low, high] = [difference, ...interval].map((value) => [asNumber(value), asNumber(value)]);
    const levels = [
      { label: "zero", colour: SAME, x, y: [0, 0], isDashed: true, isLevel: true },
      { label: "mean", colour: MEAN, x, y, low, high, isLevel: true },
    ];
    this.chart.axis.whole = x;
    this.chart.axis.followUrl();
    this.chart.show(new Lines([...levels, ...groups], { height: 260, unit: "pair" }));
    const counts = groups
      .filter((group) => group.x.length)
      .map((group) => el("span", {}, swatch(group.colour), `${number(group.x.length)} ${group.label}`));
    const key = box("legend key", counts, el("span", {}, swatch(MEAN), "the mean, in its 95% interval"));
    fill(
      this.plot,
      el("h3", {}, `The change in ${on} from ${names[0]} to ${names[1]}, on each start`),
      this.chart.node,
      key,
    );
  }

  pick(step, down, view) {
    const dot = this.chart.layer.dotAt(step, down, view);
    const index = dot ? this.pairAt.get(dot.line.x[dot.index] - 1) : undefined;
    if (index !== undefined) go(this.stateOf(index));
  }

  drawList({ names }, pairs) {
    const row = (pair, index) => {
      const cells = [number(pair.seed ?? ""), number(pair.valueA), number(pair.valueB), signed(pair.difference)];
      const onclick = (event) => event.target.closest("a") || go(this.stateOf(index));
      return el(
        "tr",
        { onclick },
        el("td", {}, el("a", { href: link(this.stateOf(index)) }, index + 1)),
        cells.map((cell) => el("td", {}, cell)),
      );
    };
    const headings = ["Pair", "Seed", ...names, "Change"].map((title) => el("th", { title }, title));
    const head = el("thead", {}, el("tr", {}, headings));
    const count =
      pairs.length > MOST_ROWS
        ? `The first ${MOST_ROWS} of ${plural(pairs.length, "pair")}`
        : plural(pairs.length, "pair");
    const hint = el("p", { className: "muted" }, `${count}. A click plays both side by side, and J and K walk them.`);
    fill(
      this.list,
      hint,
      el("table", { className: "episodes" }, head, el("tbody", {}, pairs.slice(0, MOST_ROWS).map(row))),
    );
  }
}
