// One episode in the player: what is known of it, its pictures and its values.
import { box, button, el, fill, muted } from "./common.js";
import { fullName, widthOf } from "./keys.js";
import { number, plural } from "./numbers.js";
import { Steps } from "./steps.js";
import { Values } from "./values.js";

const [DRAWN, MOST_FAULTS] = ["drawn afterwards", 3];

/** One camera's picture, with a caption that says where it is from. */
class Screen {
  constructor(source, index, steps, before) {
    const { cameras, drawn, unfinished } = source.about;
    const name = cameras[index];
    this.steps = steps;
    this.film = source.film(index);
    this.isDrawn = drawn.includes(name);
    this.position = null;
    this.name =
      name +
      (this.isDrawn && name !== DRAWN ? ` (${DRAWN})` : "") +
      (unfinished.includes(name) ? " (unfinished clip)" : "");
    this.canvas = el("canvas", { role: "img", ariaLabel: name });
    this.caption = el("figcaption");
    this.showProgress();
    // While a live episode loads again, its picture stays.
    if (before?.name === this.name)
      Object.assign(this, { canvas: before.canvas, caption: before.caption, position: before.position });
    this.node = el("figure", {}, this.canvas, this.caption);
  }

  showProgress(reached, position) {
    if (!this.isDrawn) return;
    const bar = el("progress", reached === undefined ? {} : { value: reached, max: position });
    const { withEnd } = this.steps;
    fill(
      this.caption,
      bar,
      " Drawing…",
      reached !== undefined && ` step ${number(withEnd[Math.max(reached, 0)])} of ${number(withEnd[position])}`,
    );
  }

  /** Returns a function that shows the loaded picture, or undefined if the picture is no longer wanted. */
  async load(position, later, isWanted) {
    const slowTimer = setTimeout(() => this.showProgress(), 400);
    const onProgress = (reached) => {
      clearTimeout(slowTimer);
      this.showProgress(reached, position);
    };
    try {
      const frame = await this.film.get(position, later, { isWanted, onProgress });
      return frame === undefined ? undefined : () => this.show(position, frame);
    } catch (error) {
      return () => this.show(position, null, error.message);
    } finally {
      clearTimeout(slowTimer);
    }
  }

  show(position, frame, error) {
    this.position = position;
    this.isExact = frame?.isExact ?? true;
    this.paint(frame?.image);
    let remark = error ?? "no frame for this step";
    if (frame) {
      const step = frame.step + this.steps.shift;
      remark = step === this.steps.withEnd[position] ? "" : `the frame of step ${number(step)}`;
    }
    fill(this.caption, this.name, remark && `: ${remark}`).className = error ? "alarm" : "";
  }

  paint(image) {
    const { canvas } = this;
    canvas.dataset.isExact = this.isExact;
    if (!image) return canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
    if (canvas.width !== image.width || canvas.height !== image.height)
      Object.assign(canvas, { width: image.width, height: image.height });
    canvas.classList.toggle("small", Math.max(image.width, image.height) < 256);
    canvas.getContext("2d").drawImage(image, 0, 0);
    image.close();
  }

  async sharpen() {
    const { position } = this;
    const image = this.isExact === false && (await this.film.exact(position).catch(() => null));
    if (!image || position !== this.position) return;
    this.isExact = true;
    this.paint(image);
  }
}

export class Side {
  /** `letter` is "A" or "B" in a comparison. `before` is the side that showed this live episode before it grew. */
  constructor(source, letter, player, before) {
    const { about } = source;
    this.about = about;
    this.letter = letter;
    this.player = player;
    this.steps = new Steps(source);
    this.screens = about.cameras.map((_, index) => new Screen(source, index, this.steps, before?.screens[index]));
    const hasSameKeys = JSON.stringify(before?.about.described) === JSON.stringify(about.described);
    this.values = hasSameKeys
      ? Object.assign(before.values, { steps: this.steps })
      : new Values(
          this.steps,
          (key, entry) => player.plots.add(key, entry),
          () => player.reload(),
        );
    this.labels = box("chips");
    this.showLabels(about.labels);
    const facts = [
      about.name,
      `return ${number(about.total_reward)}`,
      plural(about.length, "step"),
      about.end,
      `env ${about.env}`,
    ];
    const title = el(
      "h2",
      { title: about.run },
      letter && el("span", { className: "letter" }, letter),
      `${about.run} #${about.number}`,
    );
    const figures = this.screens.map((screen) => screen.node);
    const pictures = figures.length
      ? box("cameras", figures)
      : box("empty", `No pictures are stored, and none can be drawn. ${about.obstacle}`);
    this.node = box(
      "card side",
      box(
        "about",
        box("bar", title, muted(`at training step ${number(about.global_step)}`), this.labels),
        box("muted", facts.filter(Boolean).join(" · ")),
        this.remarks(),
      ),
      box("scene", pictures, this.values.node),
    );
  }

  remarks() {
    const { about } = this;
    const agents = Object.entries(about.returns).filter(([, sums]) => sums.length > 1);
    const returnsLine = ([key, sums]) => {
      const returns = sums.slice(0, 64).map((sum) => number(sum, 3));
      const text = `${key} per agent: ${returns.join(", ")}`;
      return el("div", { className: "muted one-line", title: text }, text);
    };
    const moreFaultyKeys = about.faults.slice(MOST_FAULTS).map((fault) => fault.key);
    return [
      agents.map(returnsLine),
      about.thinned && box("muted", `${number(about.count)} of its steps are stored, and only those are shown.`),
      !about.fromReset &&
        !this.steps.shift &&
        box("muted", "It was joined late, so its steps and its return count from there."),
      about.reason && box("alarm", `Saved because of: ${about.reason}`),
      about.faults.length > 0 &&
        box(
          "faults alarm",
          "Non-finite: ",
          about.faults.slice(0, MOST_FAULTS).map((fault) => this.faultButton(fault)),
          moreFaultyKeys.length > 0 && ` and in ${moreFaultyKeys.join(", ")}`,
        ),
    ];
  }

  faultButton(fault) {
    const key = this.steps.keys.get(fault.key);
    const name = key ? fullName(key, Math.floor(fault.entry / widthOf(key))) : fault.key;
    const step = fault.step + this.steps.shift;
    return button(`${name} at step ${number(step)}`, () => this.goTo(fault.key, fault.entry, step), {
      className: "link",
    });
  }

  /** Goes to a step, and shows one entry there. */
  goTo(name, entry, step) {
    const key = this.steps.keys.get(name);
    for (const side of key ? this.player.sides : []) side.values.reveal(name, Math.floor(entry / widthOf(key)));
    this.player.jump(step);
  }

  /** With `onRemove`, each label has a button that removes it. */
  showLabels(labels, onRemove) {
    const chip = ([name, value]) => {
      const remove =
        onRemove && button("✕", () => onRemove(name), { className: "quiet", ariaLabel: `Remove the label ${name}` });
      return el("span", { className: "chip", title: `${name}=${value}` }, el("span", {}, `${name}=${value}`), remove);
    };
    fill(this.labels, Object.entries(labels).map(chip));
  }

  /** Starts to load a step's values and each camera's picture. Each promise gives a function that shows its result. */
  load(step, laterSteps, isWanted) {
    const position = this.steps.positionOf(step);
    const later = laterSteps.map((laterStep) => this.steps.positionOf(laterStep));
    return {
      values: this.values.load(position, later),
      pictures: this.screens.map((screen) => screen.load(position, later, isWanted)),
    };
  }
}
