// The scalars of runs, overlaid, with the hyperparameters in which the runs differ.
import { Axis, Chart, HINT } from "./chart.js";
import { colour } from "./colours.js";
import { arrange, box, button, checkbox, el, empty, fill, problem, released, swatch } from "./common.js";
import { Lines, legend } from "./lines.js";
import { change, currentState, joined, lines, remember } from "./navigation.js";
import { asNumber, number, plural } from "./numbers.js";
import { RunChooser, runName } from "./runs.js";
import { ask, isMistake, slowly } from "./server.js";
import { describePoint, differing, grouped, settings, smoothed } from "./trends.js";

const [MOST_CHARTS, SMOOTHING, MOST_FAINT] = [60, 0.3, 3];
// In the URL, this groups the runs by whatever was varied, also among those that come later.
const BY_SETTINGS = "*";
const written = (value) => (value === undefined ? "" : typeof value === "string" ? value : JSON.stringify(value));

/** One name's chart. It loads while it is near the screen. `page` has what all charts share. */
class Curve {
  constructor(name, page) {
    this.name = name;
    this.page = page;
    this.found = [];
    this.hasRange = false;
    this.isSeen = false;
    this.asked = null;
    this.axis = new Axis({ name: `zoom ${name}`, onZoom: () => this.loadSoon() });
    this.chart = new Chart(this.axis, { label: name }).show(new Lines([], { height: 190 }));
    this.remark = el("span", { className: "muted one-line remark" });
    this.trouble = el("div");
    this.legend = el("div");
    this.zoomOut = button("Zoom out", () => this.axis.zoomTo(null), {
      className: "quiet push",
      hidden: !this.axis.zoom,
    });
    this.node = box(
      "card plot",
      box("bar", el("h3", { title: name }, name), this.remark, this.zoomOut),
      this.chart.node,
      this.legend,
      this.trouble,
    );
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
    // Zooming needs to know the whole range, also if the URL has a zoom from the start.
    const [start, stop] = (this.hasRange && this.axis.zoom) || [];
    const asked = this.isSeen ? { runs: joined(runs), name: this.name, latest: state.latest, start, stop } : null;
    this.asked = asked;
    try {
      for (const sample of asked ? [1, undefined] : []) {
        const answers = await (sample ? ask("trends", { ...asked, sample }) : slowly(() => ask("trends", asked)));
        if (asked !== this.asked) return;
        this.take(runs, answers, start === undefined);
        if (!answers.some((each) => each.isSample)) break;
      }
      if (asked && this.hasRange && this.axis.zoom && start === undefined) await this.load();
    } catch (error) {
      if (asked === this.asked) this.asked = null;
      if (isMistake(error)) fill(this.trouble, problem(error.message));
    }
  }

  take(runs, answers, isWhole) {
    const text = JSON.stringify([runs, answers]);
    if (text === this.text) return;
    this.text = text;
    const numbers = (each) =>
      Object.fromEntries(["mean", "low", "high"].map((name) => [name, each[name].map(asNumber)]));
    const attemptsOf = ({ attempts, isSample }, index) =>
      attempts.map((each, at) => ({
        ...each,
        ...numbers(each),
        isSample,
        run: runs[index],
        attempt: attempts.length > 1 && at + 1,
      }));
    this.found = answers.flatMap(attemptsOf).filter((each) => each.x.length);
    const steps = this.found.flatMap(({ first, last, bad }) => [Math.min(...first), Math.max(...last), ...bad]);
    const margin = (Math.max(...steps) - Math.min(...steps)) / 100;
    if (isWhole && steps.length) this.axis.whole = [Math.min(...steps) - margin, Math.max(...steps) + margin];
    this.hasRange ||= steps.length > 0;
    fill(this.trouble, answers.flatMap((each) => each.problems).map(problem));
    this.node.dataset.isWhole = String(!answers.some((each) => each.isSample));
    this.draw();
  }

  draw() {
    const { state, chooser, described } = this.page;
    const amount = Number(state.smooth ?? SMOOTHING) || 0;
    const runs = [...new Set(this.found.map((each) => each.run))];
    /** @type {any[]} */
    let all = this.found.map((found) => {
      const { run, x, mean, low, high, attempt, repeatedFrom } = found;
      const y = smoothed(mean, amount);
      const faint = y !== mean && runs.length <= MOST_FAINT ? mean : null;
      const title = chooser.nameOf(run) + (attempt ? `, attempt ${attempt}` : "");
      const tip = {
        title,
        text: (index) => number(mean[index]),
        detail: (index, isNearest) => describePoint(found, index, isNearest),
      };
      return {
        run,
        x,
        y,
        faint,
        ...tip,
        ...(state.extremes && { low, high }),
        fadesFrom: repeatedFrom,
        label: runName(run),
        colour: chooser.colourOf(run),
      };
    });
    const isSmoothed = all.some((line, index) => line.y !== this.found[index].mean);
    const isRepeated = !state.group && all.some((line) => line.x.at(-1) >= (line.fadesFrom ?? Infinity));
    if (state.group) {
      const lineOf = ([title, members]) => ({
        ...grouped(members.map((run) => all.filter((line) => line.run === run))),
        colour: chooser.colourOf(members[0]),
        label: `${title} (${plural(members.length, "run")})`,
      });
      all = [...Map.groupBy(runs, (run) => this.page.groupOf.get(run))].map(lineOf);
    }
    const whose = (run) => (chooser.rows.size > 1 ? `${runName(run)}: ` : "");
    const marks = [
      ...runs.flatMap((run) =>
        (described[run]?.restarts ?? []).map((step) => ({
          step,
          className: "restart",
          title: `${whose(run)}restarted at step ${number(step)}`,
        })),
      ),
      ...this.found.flatMap(({ run, bad }) =>
        bad.map((step) => ({ step, className: "mark", title: `${whose(run)}not finite at step ${number(step)}` })),
      ),
    ];
    const count = new Set(all.map((line) => line.label)).size;
    const hidden = new Set(count > 1 ? lines(currentState()[`hide ${this.name}`]) : []);
    const layer = new Lines(all, { height: 190, isLog: Boolean(state.log), hidden });
    this.chart.show(layer, marks);
    const isCut = state.log && all.some((line) => line.y.some((value) => value <= 0));
    const remarks = [
      this.node.dataset.isWhole === "false" && "a sample, while the rest is read…",
      isSmoothed && "smoothed",
      isRepeated && "pale where a restart went back",
      isCut && "without values of 0 or less",
    ];
    this.remark.title = this.remark.textContent = remarks.filter(Boolean).join(" · ");
    const noteHidden = () => remember({ [`hide ${this.name}`]: [...hidden].join("\n") });
    fill(this.legend, (state.group || (count > 1 && count <= 6)) && legend(layer, this.chart, noteHidden));
  }

  close() {
    this.watcher.disconnect();
    this.chart.close();
    this.asked = null;
  }
}

export function curvesView() {
  const page = { state: {}, described: {}, groupOf: new Map(), chooser: null };
  let [curves, drawnFor] = [new Map(), null];
  const redraw = () => {
    for (const curve of curves.values()) curve.draw();
  };
  const filter = el("input", { type: "search", ariaLabel: "Filter", placeholder: "Filter by name" });
  filter.oninput = () => {
    remember({ name: filter.value });
    page.state.name = filter.value;
    arrangeCurves();
  };
  const smoothing = el("input", {
    type: "range",
    min: 0,
    max: 1,
    step: 0.05,
    ariaLabel: "Smoothing",
    onchange: () => remember({ smooth: smoothing.value }),
  });
  smoothing.oninput = () => {
    page.state.smooth = smoothing.value;
    redraw();
  };
  const option = (name, label, title) =>
    Object.assign(
      checkbox(label, false, (isOn) => change({ [name]: isOn ? 1 : undefined }), { title }),
      { name },
    );
  const latest = option("latest", "Hide what a restart repeated", "");
  const options = [
    option("log", "Log scale", ""),
    option("extremes", "Extremes", "A band from the lowest to the highest value behind each point"),
    latest,
  ];
  const hparamsOf = () => Object.values(page.described).map((run) => run.hparams);
  const seeds = checkbox("Group seeds", false, (isOn) => change({ group: isOn ? BY_SETTINGS : undefined }), {
    title: "Their mean, in a band from the lowest to the highest",
  });
  const [messages, tiles, summary, grid] = [el("div"), box("tiles"), el("summary"), box("scroll")];
  const hparams = el("details", { className: "card hparams" }, summary, grid);
  const toolbar = box("bar toolbar", filter, el("label", {}, "Smoothing", smoothing), options, seeds);
  const rest = el("p", { className: "muted" });
  page.chooser = new RunChooser(toolbar, hparams, messages, tiles, rest);

  function arrangeCurves() {
    const wanted = (page.state.name ?? "").toLowerCase();
    const names = [...new Set(Object.values(page.described).flatMap((run) => run.names))]
      .filter((name) => name.toLowerCase().includes(wanted))
      .sort();
    const before = curves;
    curves = new Map(names.slice(0, MOST_CHARTS).map((name) => [name, before.get(name) ?? new Curve(name, page)]));
    for (const [name, curve] of before) if (!curves.has(name)) curve.close();
    arrange(
      tiles,
      [...curves.values()].map((curve) => curve.node),
    );
    const problems = Object.values(page.described).flatMap((run) => run.problems.map(problem));
    const advice = !page.chooser.chosen.length
      ? "Choose a run."
      : wanted
        ? "No name matches the filter."
        : "No scalars have been logged to these runs.";
    fill(messages, problems, !names.length && empty("No curves to show", advice));
    fill(
      rest,
      names.length > MOST_CHARTS && `These are ${MOST_CHARTS} of ${names.length}. Use the filter for the rest. `,
      names.length > 0 && `${HINT}.`,
    );
  }

  /** Returns the hyperparameters that the runs are grouped by. */
  function formGroups() {
    const runs = Object.entries(page.described).map(([run, { hparams }]) => [run, hparams]);
    const group = page.state.group === BY_SETTINGS ? settings(Object.fromEntries(runs)) : lines(page.state.group);
    const titleOf = (hparams) => group.map((name) => `${name}=${written(hparams[name])}`).join(", ") || "all runs";
    page.groupOf = new Map(group ? runs.map(([run, hparams]) => [run, titleOf(hparams)]) : []);
    const titles = [...new Set(page.groupOf.values())];
    page.chooser.recolour(new Map([...page.groupOf].map(([run, title]) => [run, colour(titles.indexOf(title))])));
    return group;
  }

  function drawHparams() {
    const [names, group] = [differing(hparamsOf()), formGroups()];
    [hparams.hidden, seeds.hidden] = [!names.length, page.chooser.chosen.length < 2];
    fill(summary, el("b", {}, "Hyperparameters that differ: "), names.join(", "));
    const heading = (name) => {
      const regroup = (isOn) =>
        change({ group: joined(names.filter((each) => (each === name ? isOn : group?.includes(each)))) });
      return el(
        "th",
        {},
        checkbox(name, group?.includes(name) ?? false, regroup, { title: `Group the runs by ${name}` }),
      );
    };
    const cell = (value) => el("td", { title: written(value) }, written(value));
    const row = ([run, { hparams: own }]) =>
      el(
        "tr",
        {},
        el("td", { className: "text", title: run }, swatch(page.chooser.colourOf(run)), page.chooser.nameOf(run)),
        names.map((name) => cell(own[name])),
      );
    fill(
      grid,
      el(
        "table",
        {},
        el("tr", {}, el("th", { className: "text muted" }, "Group by"), names.map(heading)),
        Object.entries(page.described).map(row),
      ),
    );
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
      Object.assign(page, {
        state: {
          ...state,
          name: filter.value,
          smooth: page.state.smooth === smoothing.value && state.smooth === undefined ? smoothing.value : state.smooth,
        },
        described: found,
      });
      const now = JSON.stringify([page.state, found]);
      if (now !== drawnFor) {
        drawnFor = now;
        smoothing.value = page.state.smooth ?? SMOOTHING;
        latest.hidden = !Object.values(found).some((run) => run.restarts.length);
        arrangeCurves();
        drawHparams();
        redraw();
      }
      for (const curve of curves.values()) curve.axis.followUrl();
      await Promise.all([...curves.values()].map((curve) => curve.load()));
    },
  };
}
