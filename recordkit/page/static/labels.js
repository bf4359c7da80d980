// Labels episodes from the keyboard: L types a label, and the digits give earlier ones again.
import { box, button, el, fill, problem, store, stored } from "./common.js";
import { inOrder } from "./navigation.js";
import { request } from "./server.js";

const MOST_QUICK = 9;

/** There is one for the whole page, so that turning to another episode interrupts no typing. */
export class Labeller {
  quick = box("bar");
  trouble = el("div");
  input = el("input", { type: "text", className: "label", ariaLabel: "Label" });
  node = box("labeller", this.trouble, box("bar", this.input, this.quick));
  // The changes are sent one after another, so that they are stored in the order in which they were made.
  sending = Promise.resolve();
  unsent = 0;

  /** `currentView()` has `labelTarget()`, which gives the episode's `rec` and `id`, and `onLabelled(labels, id)`. */
  constructor(root, currentView) {
    this.currentView = currentView;
    this.storeName = `quick labels ${root}`;
    // Each digit's label, with the time at which it was last used.
    this.known = JSON.parse(stored(this.storeName) ?? "[]");
    this.input.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== "Escape") return;
      if (event.key === "Enter" && this.input.value.trim()) this.enter(this.input.value.trim());
      this.input.value = "";
      this.input.blur();
      this.focusBefore?.focus();
    };
    addEventListener("beforeunload", (event) => this.unsent && event.preventDefault());
    this.sayFor("");
    this.drawQuick();
  }

  /** Of two episodes, `letter` is the one that takes the labels. */
  sayFor(letter) {
    this.input.placeholder = `L to label${letter && ` ${letter}`}: why=slipped`;
  }

  drawQuick() {
    const chip = ({ text }, index) =>
      button([el("kbd", {}, index + 1), el("span", {}, text)], () => this.toggle(text), {
        className: "chip",
        title: `${text}: set it or remove it`,
      });
    fill(this.quick, this.known.map(chip));
  }

  /** A label keeps its digit. A tenth takes that of the one which was used longest ago. */
  noteUse(text) {
    const own = this.known.findIndex((each) => each.text === text);
    const times = this.known.map((each) => each.time);
    const free = times.length < MOST_QUICK ? times.length : times.indexOf(Math.min(...times));
    this.known[own < 0 ? free : own] = { text, time: Math.max(0, ...times) + 1 };
    store(this.storeName, JSON.stringify(this.known));
    if (own < 0) this.drawQuick();
  }

  /** A bare word is a label that is true. */
  enter(typed) {
    const text = typed.includes("=") ? typed.replace(/\s*=\s*/, "=") : `${typed}=true`;
    this.noteUse(text);
    this.change("set", text);
  }

  toggle(text) {
    this.noteUse(text);
    this.change("toggle", text);
  }

  /** It is for the episode that the keys before it have led to, even if that is not on the screen yet. */
  change(action, text) {
    this.count(1);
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
      // It stays until it is dismissed, since the next label may be on its way already.
      const whose = target ? ` on episode ${target.id}` : "";
      const message = problem([
        `The label ${text} was not changed${whose}. ${error.message} `,
        button("Dismiss", () => message.remove(), { className: "link" }),
      ]);
      this.trouble.append(message);
    } finally {
      this.count(-1);
    }
  }

  count(change) {
    this.unsent += change;
    this.node.dataset.unsent = String(this.unsent);
  }

  /** Returns whether the key was its own. */
  onKey(event, key) {
    const known = /^[1-9]$/.test(key) && this.known[Number(key) - 1];
    if (known) this.toggle(known.text);
    else if (key === "l") {
      event.preventDefault();
      this.focusBefore = /** @type {HTMLElement} */ (document.activeElement);
      this.input.focus();
    }
    return Boolean(known) || key === "l";
  }
}
