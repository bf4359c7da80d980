// Labels episodes from the keyboard: L types a label, and the digits 1 to 9 toggle recent labels.
import { box, button, el, fill, problem, store, stored } from "./common.js";
import { inOrder } from "./navigation.js";
import { request } from "./server.js";

const MOST_QUICK = 9;

/** The whole page shares one labeller, so that turning to another episode does not interrupt typing. */
export class Labeller {
  quickBar = box("bar");
  problems = el("div");
  input = el("input", { type: "text", className: "label", ariaLabel: "Label" });
  node = box("labeller", this.problems, box("bar", this.input, this.quickBar));
  // The changes are sent one after another, so that they are stored in the order in which they were made.
  sending = Promise.resolve();
  unsent = 0;

  /** `currentView()` has `labelTarget()`, which gives the episode's `rec` and `id`, and `onLabelled(labels, id)`. */
  constructor(root, currentView) {
    this.currentView = currentView;
    this.storeName = `quick labels ${root}`;
    // Each digit's label, with the time at which it was last used.
    this.quickLabels = JSON.parse(stored(this.storeName) ?? "[]");
    this.input.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== "Escape") return;
      if (event.key === "Enter" && this.input.value.trim()) this.enter(this.input.value.trim());
      this.input.value = "";
      this.input.blur();
      this.focusBefore?.focus();
    };
    addEventListener("beforeunload", (event) => this.unsent && event.preventDefault());
    this.setSide("");
    this.drawQuick();
  }

  /** Says in the placeholder which of two episodes takes the labels. `letter` is empty if only one is shown. */
  setSide(letter) {
    this.input.placeholder = `L to label${letter && ` ${letter}`}: why=slipped`;
  }

  drawQuick() {
    const chip = ({ text }, index) =>
      button([el("kbd", {}, index + 1), el("span", {}, text)], () => this.toggle(text), {
        className: "chip",
        title: `${text}: set it or remove it`,
      });
    fill(this.quickBar, this.quickLabels.map(chip));
  }

  /** A label keeps its digit. When all digits are taken, a new label replaces the least recently used one. */
  noteUse(text) {
    const index = this.quickLabels.findIndex((label) => label.text === text);
    const times = this.quickLabels.map((label) => label.time);
    const vacancy = times.length < MOST_QUICK ? times.length : times.indexOf(Math.min(...times));
    this.quickLabels[index < 0 ? vacancy : index] = { text, time: Math.max(0, ...times) + 1 };
    store(this.storeName, JSON.stringify(this.quickLabels));
    if (index < 0) this.drawQuick();
  }

  /** Sets a label that the user has typed. A bare word stands for `word=true`. */
  enter(typed) {
    const text = typed.includes("=") ? typed.replace(/\s*=\s*/, "=") : `${typed}=true`;
    this.noteUse(text);
    this.change("set", text);
  }

  toggle(text) {
    this.noteUse(text);
    this.change("toggle", text);
  }

  /** Changes a label of the episode that earlier key presses lead to, even if that episode is not on the screen yet. */
  change(action, text) {
    this.addUnsent(1);
    inOrder(async () => {
      const target = await this.currentView().labelTarget?.();
      this.sending = this.sending.then(() => this.send(target, action, text));
    });
  }

  async send(target, action, text) {
    try {
      if (!target) throw new Error("Choose an episode first, with J and K.");
      const labels = await (await request("label", { rec: target.rec, id: target.id, [action]: text }, "POST")).json();
      this.currentView().onLabelled?.(labels, target.id);
    } catch (error) {
      // The message stays until it is dismissed, since the next label may be on its way already.
      const whose = target ? ` on episode ${target.id}` : "";
      const message = problem([
        `The label ${text} was not changed${whose}. ${error.message} `,
        button("Dismiss", () => message.remove(), { className: "link" }),
      ]);
      this.problems.append(message);
    } finally {
      this.addUnsent(-1);
    }
  }

  addUnsent(change) {
    this.unsent += change;
    this.node.dataset.unsent = String(this.unsent);
  }

  /** Returns whether it handled the key. */
  onKey(event, key) {
    const label = /^[1-9]$/.test(key) && this.quickLabels[Number(key) - 1];
    if (label) this.toggle(label.text);
    else if (key === "l") {
      event.preventDefault();
      this.focusBefore = /** @type {HTMLElement} */ (document.activeElement);
      this.input.focus();
    }
    return Boolean(label) || key === "l";
  }
}
