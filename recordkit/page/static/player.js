// One or two episodes on one timeline: their pictures, values and plots, always of the same step.
import { box, button, checkbox, choice, clamp, el, fill, problem, sleep, upTo } from "./common.js";
import { currentState, remember } from "./navigation.js";
import { indexAt, nearestIndex, number } from "./numbers.js";
import { Plots } from "./plots.js";
import { Side } from "./side.js";

const SPEEDS = [0.1, 0.25, 0.5, 1, 2, 4, 16].map((speed) => [speed, `${speed}×`]);
const [MOST_FPS, LEAST_FPS, AHEAD_SECONDS] = [60, 5, 2];
const STALL_MILLISECONDS = 150; // A longer wait for a step stops the playback clock.
const LOOP_MILLISECONDS = 400; // The pause at the end, before playback starts over.
const SETTLE_MILLISECONDS = 250; // After this long on one step, the exact picture is loaded.
// These stay as they are from one episode to the next.
const settings = { speed: 1, loops: true };

export class Player {
  /** The caller fills `tools`, the bar above the player. */
  constructor(state) {
    // `timeline` has every step that an episode has stored. `wanted` and `shown` are indices into it.
    this.sides = [];
    this.timeline = [0];
    this.wanted = 0;
    this.shown = -1;
    this.playing = null;
    this.loading = null;
    this.isLeft = false;
    this.startStep = Math.max(Number(state.step) || 0, 0);
    this.plots = new Plots(state, (step) => this.jump(this.timeline[nearestIndex(this.timeline, step)]));
    this.scrubber = el("input", {
      type: "range",
      min: 0,
      value: 0,
      ariaLabel: "Step",
      oninput: () => this.move(Number(this.scrubber.value)),
    });
    this.play = button("Play", () => this.toggle(), { className: "primary", title: "Space" });
    this.tools = box("bar tools");
    this.problems = el("div");
    this.stage = box("sides");
    this.position = el("span", { id: "position" });
    this.jumps = box("bar");
    const transport = box(
      "bar card transport",
      this.play,
      button("‹", () => this.move(this.wanted - 1), { ariaLabel: "Previous step", title: "←, or with Shift 10 steps" }),
      button("›", () => this.move(this.wanted + 1), { ariaLabel: "Next step", title: "→, or with Shift 10 steps" }),
      this.scrubber,
      this.position,
      choice("Speed", SPEEDS, settings.speed, (value) => (settings.speed = Number(value))),
      checkbox("Loop", settings.loops, (loops) => (settings.loops = loops)),
      this.jumps,
    );
    this.node = box("player", this.tools, transport, this.problems, box("panes", this.stage, this.plots.node));
  }

  /** Puts something else in the place of the pictures and plots. */
  showInstead(...children) {
    fill(this.node, this.tools, box("card instead", ...children));
  }

  get step() {
    return this.timeline[this.wanted];
  }

  get last() {
    return this.timeline.length - 1;
  }

  /** Shows these episodes, at the step that is open. If that is the last step, it follows a live episode as it grows. */
  async show(sources) {
    const step = !this.sides.length ? this.startStep : this.wanted === this.last && this.last ? Infinity : this.step;
    const scrolled = this.sides.map(({ values }) => [values.node, values.node.scrollTop]);
    this.sides = sources.map(
      (source, index) => new Side(source, sources.length > 1 ? "AB"[index] : "", this, this.sides[index]),
    );
    const [first, second] = this.sides.map((side) => side.steps.withEnd);
    this.timeline = second ? Float64Array.from(new Set([...first, ...second])).sort() : first;
    this.scrubber.max = String(this.last);
    const { about, steps } = this.sides[0];
    const faulty = this.sides.filter((side) => side.about.faults.length);
    const toFault = () => {
      const at = (side) => side.about.faults[0].step + side.steps.shift;
      const side = faulty.toSorted((a, b) => at(a) - at(b))[0];
      side.goTo(side.about.faults[0].key, side.about.faults[0].entry, at(side));
    };
    fill(
      this.jumps,
      this.sides.some((side) => !side.about.knowsRate) &&
        el("span", { className: "chip", title: `1× plays ${about.fps} steps a second.` }, "rate unknown"),
      button("Lowest reward", () => this.jump(about.lowest + steps.shift)),
      faulty.length > 0 && button("First non-finite", toFault, { className: "alarm" }),
    );
    this.node.classList.toggle("comparing", sources.length > 1);
    fill(
      this.stage,
      this.sides.map((side) => side.node),
    );
    for (const [node, top] of scrolled) node.scrollTop = top;
    this.shown = -1;
    this.seek(indexAt(this.timeline, step));
    await this.plots.show(this.sides, [this.timeline[0], this.timeline[this.last]]);
  }

  /** Shows an index of the timeline, and prefetches the `later` ones. During a load, only the last seek counts. */
  seek(index, later = []) {
    this.wanted = clamp(index, 0, this.last);
    this.scrubber.value = String(this.wanted);
    this.later = later;
    this.loading ??= this.catchUp().finally(() => (this.loading = null));
    return this.loading;
  }

  async catchUp() {
    try {
      await null;
      while (this.shown !== this.wanted && !this.isLeft) await this.loadWanted();
      fill(this.problems);
      this.settleSoon();
    } catch (error) {
      if (!this.isLeft) fill(this.problems, problem(error.message));
      this.pause();
    }
  }

  async loadWanted() {
    const [index, step, sides, reloads] = [this.wanted, this.step, this.sides, this.reloads];
    const isCurrent = () => !this.isLeft && sides === this.sides;
    const isWanted = () => isCurrent() && index === this.wanted;
    const laterSteps = this.later.map((laterIndex) => this.timeline[laterIndex]);
    const loads = sides.map((side) => side.load(step, laterSteps, isWanted));
    const pictures = Promise.all(loads.flatMap((load) => load.pictures));
    const values = await Promise.all(loads.map((load) => load.values));
    // The first picture may take long. Until it is shown the values cannot be out of step, so they need not wait.
    if (sides.some((side) => side.screens.some((screen) => screen.position === null)))
      for (const show of values) show();
    const showFunctions = [...values, ...(await pictures)];
    if (!isCurrent() || showFunctions.includes(undefined)) return;
    for (const show of showFunctions) show();
    this.shown = reloads === this.reloads ? index : -1;
    this.plots.axis.moveCursor(step);
    fill(this.position, `${number(step)} / ${number(this.timeline[this.last])}`).dataset.at = step;
  }

  /** Once the user rests on a step, the URL notes it and the pictures become exact. */
  settleSoon() {
    clearTimeout(this.settleTimer);
    this.settleTimer = setTimeout(() => {
      if (this.isLeft || this.playing || this.loading) return;
      this.noteStep();
      for (const side of this.sides) for (const screen of side.screens) screen.sharpen();
    }, SETTLE_MILLISECONDS);
  }

  noteStep() {
    if (currentState().step !== String(this.step)) remember({ view: "episode", step: this.step });
  }

  reload() {
    this.shown = -1;
    this.reloads = {};
    this.seek(this.wanted, this.later);
  }

  move(index) {
    this.pause();
    this.seek(index);
  }

  jump(step) {
    this.move(indexAt(this.timeline, step));
  }

  pause() {
    this.playing = null;
    fill(this.play, "Play");
    this.settleSoon();
  }

  toggle() {
    if (this.playing || !this.sides.length) return this.pause();
    fill(this.play, "Pause");
    this.playing = {};
    this.run(this.playing);
  }

  /** Plays in real time, skipping steps that cannot be shown in time. The clock stops only to wait for pictures. */
  async run(playback) {
    const fps = Math.max(...this.sides.map((side) => side.about.fps));
    const isDrawn = this.sides.some((side) => side.screens.some((screen) => screen.isDrawn));
    let [clock, before, stalls] = [this.wanted < this.last ? this.wanted : 0, performance.now(), 0];
    while (this.playing === playback) {
      const rate = fps * settings.speed;
      // Repeated stalls widen the stride, so that fewer pictures are fetched, unless the pictures are being drawn.
      const stride = Math.ceil(
        clamp(rate / MOST_FPS + (isDrawn ? 0 : Math.max(stalls - 1, 0)), 1, Math.max(rate / LEAST_FPS, 1)),
      );
      const index = clock >= this.last ? this.last : Math.floor(clock / stride) * stride;
      if (index !== this.shown)
        await this.seek(index, this.upcoming(index, stride, Math.ceil((rate * AHEAD_SECONDS) / stride)));
      const hasStalled = performance.now() - before > STALL_MILLISECONDS;
      if (hasStalled && !document.hidden) stalls++;
      if (hasStalled) before = performance.now();
      if (index === this.last) {
        if (!settings.loops) return this.playing === playback && this.pause();
        await sleep(LOOP_MILLISECONDS);
        [clock, before] = [0, performance.now()];
        continue;
      }
      await new Promise(requestAnimationFrame);
      const now = performance.now();
      clock += (Math.min(now - before, 1000) / 1000) * rate;
      before = now;
    }
  }

  /** The indices that playback will show next. */
  upcoming(index, stride, count) {
    const lap = Math.ceil(this.last / stride) + 1;
    const turns = upTo(Math.min(count, lap)).map((ahead) => Math.ceil(index / stride) + ahead + 1);
    return turns
      .filter((turn) => settings.loops || turn < lap)
      .map((turn) => Math.min((turn % lap) * stride, this.last));
  }

  onKey(event) {
    const stride = event.shiftKey ? 10 : 1;
    const targets = { ArrowLeft: this.wanted - stride, ArrowRight: this.wanted + stride, Home: 0, End: this.last };
    const to = targets[event.key];
    if (to === undefined && (event.key !== " " || event.target.matches("[type=checkbox], summary"))) return;
    event.preventDefault();
    if (to === undefined) this.toggle();
    else this.move(to);
  }

  leave() {
    this.isLeft = true;
    this.pause();
    this.plots.close();
  }
}
