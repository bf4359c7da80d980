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
// As the URL's `group`, this groups by every hyperparameter that was varied, including in runs that start later.
const BY_SETTINGS = "*";
const hparamText = (value) => (value === undefined ? "" : typeof value === "string" ? value : JSON.stringify(value));

/** The chart of one scalar. It loads only while it is near the screen. `page` has what all charts share. */
class Curve {
  constructor(name, page) {
    this.name = name;
    this.page = page;
    this.attempts = [];
    this.hasRange = false;
    this.isSeen = false;
    this.latestRequest = null;
    this.axis = new Axis({ name: `zoom ${name}`, onZoom: () => this.loadSoon() });
    this.chart = new Chart(this.axis, { label: name }).show(new Lines([], { height: 190 }));
    this.remark = el("span", { className: "muted one-line remark" });
    this.problems = el("div");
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
      this.problems,
    );
    const onSight = (entries) => {
      this.isSeen = entries.at(-1).isIntersecting;
      if (this.isSeen && !this.latestRequest) this.load();
    };
    this.observer = new IntersectionObserver(onSight, { rootMargin: "200px" });
    this.observer.observe(this.node);
  }

  loadSoon() {
    this.zoomOut.hidden = !this.axis.zoom;
    clearTimeout(this.loadTimer);
    this.loadTimer = setTimeout(() => this.load(), 120);
  }

  /** Loads a long curve twice: first a sample of its points, which is quick, and then all of them. */
  async load() {
    const { state, described } = this.page;
    const runs = Object.keys(described).filter((run) => described[run].names.includes(this.name));
    // Zooming needs the whole range of steps, so the first request ignores a zoom in the URL.
    const [start, stop] = (this.hasRange && this.axis.zoom) || [];
    const request = this.isSeen ? { runs: joined(runs), name: this.name, latest: state.latest, start, stop } : null;
    this.latestRequest = request;
    try {
      for (const sample of request ? [1, undefined] : []) {
        const answers = await (sample ? ask("trends", { ...request, sample }) : slowly(() => ask("trends", request)));
        if (request !== this.latestRequest) return;
        this.setAnswers(runs, answers, start === undefined);
        if (!answers.some((answer) => answer.isSample)) break;
      }
      if (request && this.hasRange && this.axis.zoom && start === undefined) await this.load();
    } catch (error) {
      if (request === this.latestRequest) this.latestRequest = null;
      if (isMistake(error)) fill(this.problems, problem(error.message));
    }
  }

  setAnswers(runs, answers, isWhole) {
    const text = JSON.stringify([runs, answers]);
    if (text === this.text) return;
    this.text = text;
    const numbers = (attempt) =>
      Object.fromEntries(["mean", "low", "high"].map((name) => [name, attempt[name].map(asNumber)]));
    const attemptsOf = ({ attempts, isSample }, index) =>
      attempts.map((attempt, at) => ({
        ...attempt,
        ...numbers(attempt),
        isSample,
        run: runs[index],
        attemptNumber: attempts.length > 1 && at + 1,
      }));
    this.attempts = answers.flatMap(attemptsOf).filter((attempt) => attempt.x.length);
    const steps = this.attempts.flatMap(({ first, last, bad }) => [Math.min(...first), Math.max(...last), ...bad]);
    const margin = (Math.max(...steps) - Math.min(...steps)) / 100;
    if (isWhole && steps.length) this.axis.whole = [Math.min(...steps) - margin, Math.max(...steps) + margin];
    this.hasRange ||= steps.length > 0;
    fill(this.problems, answers.flatMap((answer) => answer.problems).map(problem));
    this.node.dataset.isWhole = String(!answers.some((answer) => answer.isSample));
    this.draw();
  }

  draw() {
    const { state, chooser, described } = this.page;
    const amount = Number(state.smooth ?? SMOOTHING) || 0;
    const runs = [...new Set(this.attempts.map((attempt) => attempt.run))];
    /** @type {any[]} */
    let drawnLines = this.attempts.map((attempt) => {
      const { run, x, mean, low, high, attemptNumber, repeatedFrom } = attempt;
      const y = smoothed(mean, amount);
      const faint = y !== mean && runs.length <= MOST_FAINT ? mean : null;
      const title = chooser.nameOf(run) + (attemptNumber ? `, attempt ${attemptNumber}` : "");
      return {
        run,
        x,
        y,
        faint,
        title,
        text: (index) => number(mean[index]),
        detail: (index, isNearest) => describePoint(attempt, index, isNearest),
        ...(state.extremes && { low, high }),
        fadesFrom: repeatedFrom,
        label: runName(run),
        colour: chooser.colourOf(run),
      };
    });
    const isSmoothed = drawnLines.some((line, index) => line.y !== this.attempts[index].mean);
    const isRepeated = !state.group && drawnLines.some((line) => line.x.at(-1) >= (line.fadesFrom ?? Infinity));
    if (state.group) {
      const lineOf = ([title, members]) => ({
        ...grouped(members.map((run) => drawnLines.filter((line) => line.run === run))),
        colour: chooser.colourOf(members[0]),
        label: `${title} (${plural(members.length, "run")})`,
      });
      drawnLines = [...Map.groupBy(runs, (run) => this.page.groupOf.get(run))].map(lineOf);
    }
    const runPrefix = (run) => (chooser.rows.size > 1 ? `${runName(run)}: ` : "");
    const marks = [
      ...runs.flatMap((run) =>
        (described[run]?.restarts ?? []).map((step) => ({
          step,
          className: "restart",
          title: `${runPrefix(run)}restarted at step ${number(step)}`,
        })),
      ),
      ...this.attempts.flatMap(({ run, bad }) =>
        bad.map((step) => ({ step, className: "mark", title: `${runPrefix(run)}not finite at step ${number(step)}` })),
      ),
    ];
    const count = new Set(drawnLines.map((line) => line.label)).size;
    const hidden = new Set(count > 1 ? lines(currentState()[`hide ${this.name}`]) : []);
    const layer = new Lines(drawnLines, { height: 190, isLog: Boolean(state.log), hidden });
    this.chart.show(layer, marks);
    const omitsValues = state.log && drawnLines.some((line) => line.y.some((value) => value <= 0));
    const remarks = [
      this.node.dataset.isWhole === "false" && "a sample, while the rest is read…",
      isSmoothed && "smoothed",
      isRepeated && "pale where a restart went back",
      omitsValues && "without values of 0 or less",
    ];
    this.remark.title = this.remark.textContent = remarks.filter(Boolean).join(" · ");
    const rememberHidden = () => remember({ [`hide ${this.name}`]: [...hidden].join("\n") });
    fill(this.legend, (state.group || (count > 1 && count <= 6)) && legend(layer, this.chart, rememberHidden));
  }

  close() {
    this.observer.disconnect();
    this.chart.close();
    this.latestRequest = null;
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
  const seeds = checkbox("Group seeds", false, (isOn) => change({ group: isOn ? BY_SETTINGS : undefined }), {
    title: "Their mean, in a band from the lowest to the highest",
  });
  const [messages, tiles, summary, grid] = [el("div"), box("tiles"), el("summary"), box("scroll")];
  const hparams = el("details", { className: "card hparams" }, summary, grid);
  const toolbar = box("bar toolbar", filter, el("label", {}, "Smoothing", smoothing), options, seeds);
  const footnote = el("p", { className: "muted" });
  page.chooser = new RunChooser(toolbar, hparams, messages, tiles, footnote);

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
      footnote,
      names.length > MOST_CHARTS && `These are ${MOST_CHARTS} of ${names.length}. Use the filter for the rest. `,
      names.length > 0 && `${HINT}.`,
    );
  }

  /** Gives each run its group and that group's colour. Returns the hyperparameters that the runs are grouped by. */
  function formGroups() {
    const runs = Object.entries(page.described).map(([run, { hparams }]) => [run, hparams]);
    const group = page.state.group === BY_SETTINGS ? settings(Object.fromEntries(runs)) : lines(page.state.group);
    const titleOf = (hparams) => group.map((name) => `${name}=${hparamText(hparams[name])}`).join(", ") || "all runs";
    page.groupOf = new Map(group ? runs.map(([run, hparams]) => [run, titleOf(hparams)]) : []);
    const titles = [...new Set(page.groupOf.values())];
    page.chooser.recolour(new Map([...page.groupOf].map(([run, title]) => [run, colour(titles.indexOf(title))])));
    return group;
  }

  function drawHparams() {
    const names = differing(Object.values(page.described).map((run) => run.hparams));
    const group = formGroups();
    [hparams.hidden, seeds.hidden] = [!names.length, page.chooser.chosen.length < 2];
    fill(summary, el("b", {}, "Hyperparameters that differ: "), names.join(", "));
    const heading = (name) => {
      const regroup = (isOn) =>
        change({ group: joined(names.filter((other) => (other === name ? isOn : group?.includes(other)))) });
      const isGrouped = group?.includes(name) ?? false;
      return el("th", {}, checkbox(name, isGrouped, regroup, { title: `Group the runs by ${name}` }));
    };
    const cell = (value) => el("td", { title: hparamText(value) }, hparamText(value));
    const row = ([run, { hparams: runHparams }]) =>
      el(
        "tr",
        {},
        el("td", { className: "text", title: run }, swatch(page.chooser.colourOf(run)), page.chooser.nameOf(run)),
        names.map((name) => cell(runHparams[name])),
      );
    const head = el("tr", {}, el("th", { className: "text muted" }, "Group by"), names.map(heading));
    fill(grid, el("table", {}, head, Object.entries(page.described).map(row)));
  }

  return {
    node: page.chooser.node,
    async update(state, contents) {
      if (!page.chooser.update(state, contents)) return;
      if (filter.value !== (state.name ?? "")) filter.value = state.name ?? "";
      for (const toggle of options) toggle.input.checked = Boolean(state[toggle.name]);
      seeds.input.checked = Boolean(state.group);
      const described = await ask("runs", { runs: joined(page.chooser.chosen) });
      await released();
      // The slider's value reaches the URL only when the user lets go of it.
      const isSliding = page.state.smooth === smoothing.value && state.smooth === undefined;
      page.state = { ...state, name: filter.value, smooth: isSliding ? smoothing.value : state.smooth };
      page.described = described;
      const now = JSON.stringify([page.state, described]);
      if (now !== drawnFor) {
        drawnFor = now;
        smoothing.value = page.state.smooth ?? SMOOTHING;
        latest.hidden = !Object.values(described).some((run) => run.restarts.length);
        arrangeCurves();
        drawHparams();
        redraw();
      }
      for (const curve of curves.values()) curve.axis.followUrl();
      await Promise.all([...curves.values()].map((curve) => curve.load()));
    },
  };
}
