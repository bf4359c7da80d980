// Labels episodes from the keyboard: L types a label, and the digits give the latest ones again.
import { box, button, el, fill, problem, store, stored } from "./common.js";
import { request } from "./server.js";

const MOST_QUICK = 9;

export class Labeller {
  /** `target()` gives the episode's `rec`, `id` and `labels`, or nothing. `onLabelled(labels, id)` follows each change. */
  constructor(root, target, onLabelled) {
    Object.assign(this, { target, onLabelled, storeName: `labels ${root}`, quick: box("bar"), trouble: el("span") });
    this.input = el("input", { type: "text", className: "label", ariaLabel: "Label", placeholder: "L to label: why=slipped" });
    this.input.onkeydown = (event) => {
      if (event.key === "Enter" && this.input.value.trim()) this.enter(this.input.value.trim());
      if (event.key === "Enter" || event.key === "Escape") (this.focusBefore ?? this.input).focus();
      if (event.key === "Enter" || event.key === "Escape") this.input.blur();
    };
    this.node = box("bar labeller", this.input, this.quick, this.trouble);
    this.drawQuick();
  }

  get known() {
    return JSON.parse(stored(this.storeName) ?? "[]");
  }

  drawQuick() {
    const chip = (text, index) => button([el("kbd", {}, index + 1), el("span", {}, text)], () => this.toggle(text), { className: "chip", title: `${text}: set it or remove it` });
    fill(this.quick, this.known.map(chip));
  }

  /** A bare word is a label that is true. A label keeps its digit until nine newer ones have come. */
  async enter(typed) {
    const text = typed.includes("=") ? typed.replace(/\s*=\s*/, "=") : `${typed}=true`;
    if (!(await this.send({ set: text }))) return;
    this.input.value = "";
    if (!this.known.includes(text)) store(this.storeName, JSON.stringify([...this.known, text].slice(-MOST_QUICK)));
    this.drawQuick();
  }

  toggle(text) {
    const [, name, value] = text.match(/^([^=]*)=(.*)$/s);
    const now = this.target()?.labels[name];
    const isSet = now !== undefined && [value, value.slice(1, -1), value.toLowerCase(), String(Number(value))].includes(String(now));
    return this.send(isSet ? { remove: name } : { set: text });
  }

  async send(change) {
    try {
      const { rec, id } = this.target() ?? {};
      if (!id) throw new Error("Choose an episode first, with J and K.");
      this.onLabelled(await (await request("label", { rec, id, ...change }, "POST")).json(), id);
      fill(this.trouble);
      return true;
    } catch (error) {
      fill(this.trouble, problem(`The label was not set. ${error.message}`));
      return false;
    }
  }

  /** Returns whether the key was its own. */
  onKey(event) {
    const text = /^[1-9]$/.test(event.key) && this.known[event.key - 1];
    if (text) this.toggle(text);
    else if (event.key === "l") {
      event.preventDefault();
      this.focusBefore = document.activeElement;
      this.input.focus();
    }
    return Boolean(text) || event.key === "l";
  }
}
