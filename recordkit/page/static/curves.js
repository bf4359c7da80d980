// The scalars of runs, overlaid, with the hyperparameters in which the runs differ.
import { Axis, Chart, HINT } from "./chart.js";
import { colour } from "./colours.js";
import { arrange, box, button, checkbox, el, empty, fill, muted, problem, released, swatch } from "./common.js";
import { Lines, legend } from "./lines.js";
import { change, joined, lines, remember } from "./navigation.js";
import { asNumber, number, plural } from "./numbers.js";
import { RunChooser, runName } from "./runs.js";
import { ask, isAborted, slowly } from "./server.js";
import { differing, grouped, settings, smoothed } from "./trends.js";

const [MOST_CHARTS, SMOOTHING, MOST_FAINT] = [60, 0.3, 3];
const written = (value) => (value === undefined ? "" : typeof value === "string" ? value : JSON.stringify(value));

/** One name's chart. It loads while it is near the screen. `page` has what all charts share. */
class Curve {
  constructor(name, page) {
    Object.assign(this, { name, page, found: [], hidden: new Set(), isSeen: false, asked: null });
    this.axis = new Axis(() => this.loadSoon());
    this.chart = new Chart(this.axis, { label: name }).show(new Lines([], { height: 190 }));
    [this.remark, this.trouble, this.legend] = [muted(), el("div"), el("div")];
    this.zoomOut = button("Zoom out", () => this.axis.zoomTo(null), { className: "quiet push", hidden: true });
    this.node = box("card plot", box("bar", el("h3", { title: name }, name), this.remark, this.zoomOut), this.chart.node, this.legend, this.trouble);
    const onSight = (entries) => {
      this.isSeen = entries.at(-1).isIntersecting;
      if (this.isSeen && !this.asked) this.load();
    };
    this.watcher = new IntersectionObserver(onSight, { rootMargin: "200px" });
    this.watcher.observe(this.node);
  }

  loadSoon() {
    this.zoomOut.hidden = !this.axis.zoom;
    clearTimeout(this.soon);
    this.soon = setTimeout(() => this.load(), 120);
  }

  /** A long curve comes first as a sample of its points, and then whole. */
  async load() {
    const { state, described } = this.page;
    const runs = Object.keys(described).filter((run) => described[run].names.includes(this.name));
    const [start, stop] = this.axis.zoom ?? [];
    const asked = (this.asked = this.isSeen ? { runs: joined(runs), name: this.name, latest: state.latest, start, stop } : null);
    try {
      for (const sample of asked ? [1, undefined] : []) {
        const answers = await (sample ? ask("trends", { ...asked, sample }) : slowly(() => ask("trends", asked)));
        if (asked !== this.asked) return;
        this.take(runs, answers, start === undefined);
        if (!answers.some((each) => each.isSample)) break;
      }
    } catch (error) {
      if (asked === this.asked) this.asked = null;
      if (!isAborted(error) && !(error instanceof TypeError)) fill(this.trouble, problem(error.message));
    }
  }

  take(runs, answers, isWhole) {
    const text = JSON.stringify([runs, answers]);
    if (text === this.text) return;
    this.text = text;
    const numbers = (each) => Object.fromEntries(["mean", "low", "high"].map((name) => [name, each[name].map(asNumber)]));
    this.found = answers.map((each, index) => ({ ...each, ...(each.x && numbers(each)), run: runs[index] })).filter((each) => each.x?.length);
    const steps = this.found.flatMap(({ x, bad }) => [x[0], x.at(-1), ...bad]);
    const margin = (Math.max(...steps) - Math.min(...steps)) / 100;
    if (isWhole && steps.length) this.axis.whole = [Math.min(...steps) - margin, Math.max(...steps) + margin];
    fill(this.trouble, answers.map((each) => each.problem && problem(each.problem)));
    this.node.dataset.isWhole = !answers.some((each) => each.isSample);
    this.draw();
  }

  draw() {
    const { state, chooser, described } = this.page;
    const amount = Number(state.smooth ?? SMOOTHING) || 0;
    let all = this.found.map(({ run, x, mean, low, high }) => {
      const y = smoothed(mean, amount);
      const text = (index) => number(y[index]) + (y === mean ? "" : ` (unsmoothed ${number(mean[index], 4)})`);
      const faint = y !== mean && this.found.length <= MOST_FAINT ? mean : null;
      return { run, x, y, text, faint, ...(state.extremes && { low, high }), label: runName(run), colour: chooser.colourOf(run) };
    });
    if (state.group) {
      const titleOf = ({ run }) => lines(state.group).map((name) => `${name}=${written(described[run]?.hparams[name])}`).join(", ") || "all runs";
      const titles = [...new Set(Object.keys(described).map((run) => titleOf({ run })))];
      all = [...Map.groupBy(all, titleOf)].map(([title, members]) => ({ ...grouped(members), colour: colour(Math.max(titles.indexOf(title), 0)), label: `${title} (${plural(members.length, "run")})` }));
    }
    const marks = this.found.flatMap(({ run, bad }) => {
      const whose = chooser.rows.size > 1 ? `${runName(run)}: ` : "";
      const restarts = (described[run]?.restarts ?? []).map((step) => ({ step, className: "restart", title: `${whose}restarted at step ${number(step)}` }));
      return [...restarts, ...bad.map((step) => ({ step, className: "mark", title: `${whose}not finite at step ${number(step)}` }))];
    });
    const layer = new Lines(all, { height: 190, isLog: Boolean(state.log), hidden: all.length > 1 ? this.hidden : new Set() });
    this.chart.show(layer, marks);
    const isCut = state.log && all.some((line) => line.y.some((value) => value <= 0));
    fill(this.remark, this.node.dataset.isWhole === "false" ? "a sample, while the rest is read…" : isCut && "without values of 0 or less");
    fill(this.legend, (state.group || (all.length > 1 && all.length <= 6)) && legend(layer, this.chart));
  }

  close() {
    this.watcher.disconnect();
    this.chart.close();
    this.asked = null;
  }
}

export function curvesView() {
  const page = { state: {}, described: {} };
  let [curves, drawnFor] = [new Map(), null];
  const redraw = () => curves.forEach((curve) => curve.draw());
  const filter = el("input", { type: "search", ariaLabel: "Filter", placeholder: "Filter by name" });
  filter.oninput = () => {
    remember({ name: filter.value });
    page.state.name = filter.value;
    arrangeCurves();
  };
  const smoothing = el("input", { type: "range", min: 0, max: 1, step: 0.05, ariaLabel: "Smoothing", onchange: () => remember({ smooth: smoothing.value }) });
  smoothing.oninput = () => {
    page.state.smooth = smoothing.value;
    redraw();
  };
  const option = (name, label, title) => Object.assign(checkbox(label, false, (isOn) => change({ [name]: isOn ? 1 : undefined }), { title }), { name });
  const latest = option("latest", "Hide what a restart repeated", "");
  const options = [option("log", "Log scale", ""), option("extremes", "Extremes", "A band from the lowest to the highest value behind each point"), latest];
  const hparamsOf = () => Object.values(page.described).map((run) => run.hparams);
  const seeds = checkbox("Group seeds", false, (isOn) => change({ group: isOn ? joined(settings(hparamsOf())) : undefined }), { title: "Their mean, in a band from the lowest to the highest" });
  const [messages, tiles, summary, grid] = [el("div"), box("tiles"), el("summary"), box("scroll")];
  const hparams = el("details", { className: "card hparams" }, summary, grid);
  const toolbar = box("bar toolbar", filter, el("label", {}, "Smoothing", smoothing), options, seeds);
  const rest = el("p", { className: "muted" });
  page.chooser = new RunChooser(toolbar, hparams, messages, tiles, rest);

  function arrangeCurves() {
    const wanted = (page.state.name ?? "").toLowerCase();
    const names = [...new Set(Object.values(page.described).flatMap((run) => run.names))].filter((name) => name.toLowerCase().includes(wanted)).sort();
    const before = curves;
    curves = new Map(names.slice(0, MOST_CHARTS).map((name) => [name, before.get(name) ?? new Curve(name, page)]));
    before.forEach((curve, name) => curves.has(name) || curve.close());
    arrange(tiles, [...curves.values()].map((curve) => curve.node));
    const problems = Object.values(page.described).map((run) => run.problem && problem(run.problem));
    const advice = !page.chooser.chosen.length ? "Choose a run." : wanted ? "No name matches the filter." : "No scalars have been logged to these runs.";
    fill(messages, problems, !names.length && empty("No curves to show", advice));
    fill(rest, names.length > MOST_CHARTS && `These are ${MOST_CHARTS} of ${names.length}. Use the filter for the rest. `, names.length > 0 && `${HINT}.`);
  }

  function drawHparams() {
    const [names, group] = [differing(hparamsOf()), lines(page.state.group)];
    [hparams.hidden, seeds.hidden] = [!names.length, page.chooser.chosen.length < 2];
    fill(summary, el("b", {}, "Hyperparameters that differ: "), names.join(", "));
    const heading = (name) => {
      const regroup = (isOn) => change({ group: joined(names.filter((each) => (each === name ? isOn : group?.includes(each)))) });
      return el("th", {}, checkbox(name, group?.includes(name) ?? false, regroup, { title: `Group the runs by ${name}` }));
    };
    const cell = (value) => el("td", { title: written(value) }, written(value));
    const row = ([run, { hparams: own }]) => el("tr", {}, el("td", { className: "text", title: run }, swatch(page.chooser.colourOf(run)), runName(run)), names.map((name) => cell(own[name])));
    fill(grid, el("table", {}, el("tr", {}, el("th", { className: "text muted" }, "Group by"), names.map(heading)), Object.entries(page.described).map(row)));
  }

  return {
    node: page.chooser.node,
    async update(state, contents) {
      if (!page.chooser.update(state, contents)) return;
      if (filter.value !== (state.name ?? "")) filter.value = state.name ?? "";
      for (const each of options) each.input.checked = Boolean(state[each.name]);
      seeds.input.checked = Boolean(state.group);
      const found = await ask("runs", { runs: joined(page.chooser.chosen) });
      await released();
      Object.assign(page, { state: { ...state, name: filter.value, smooth: page.state.smooth === smoothing.value && state.smooth === undefined ? smoothing.value : state.smooth }, described: found });
      const now = JSON.stringify([page.state, found]);
      if (now !== drawnFor) {
        drawnFor = now;
        smoothing.value = page.state.smooth ?? SMOOTHING;
        latest.hidden = !Object.values(found).some((run) => run.restarts.length);
        arrangeCurves();
        drawHparams();
        redraw();
      }
      await Promise.all([...curves.values()].map((curve) => curve.load()));
    },
  };
}
