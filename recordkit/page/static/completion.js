// A field for a query, which offers the names that fit the word being typed.
import { box, el, fill, muted } from "./common.js";

const MOST_OFFERS = 12;

/** `names()` gives a promise of [text, kind]. `onChange` is called for Enter, and when the field is left. */
export function queryField(label, placeholder, names, onChange) {
  const list = el("ul", { role: "listbox", id: `offers-${label.replaceAll(" ", "-")}`, hidden: true });
  const input = el("input", { type: "search", role: "combobox", ariaLabel: label, ariaExpanded: false, placeholder, autocomplete: "off", spellcheck: false });
  input.setAttribute("aria-controls", list.id);
  let [offers, active] = [[], -1];
  const word = () => input.value.slice(0, input.selectionStart).match(/[\p{L}_`][\p{L}\p{N}_./~`]*(\[[\p{L}\p{N}_"]*)?$/u)?.[0] ?? "";

  function draw(found) {
    offers = found;
    const item = ([text, kind], index) => {
      const node = el("li", { role: "option", ariaSelected: index === active }, el("span", {}, text), muted(kind));
      node.onpointerdown = (event) => {
        event.preventDefault();
        accept(text);
      };
      return node;
    };
    fill(list, offers.map(item)).hidden = !offers.length;
    input.ariaExpanded = offers.length > 0;
  }

  async function offer() {
    const known = await names().catch(() => []);
    const typed = word().toLowerCase();
    const fits = ([text, kind]) => text.toLowerCase().includes(typed) && text.toLowerCase() !== typed && (kind !== "entry" || typed.length > 1);
    const rank = ([text, kind]) => Number(!text.toLowerCase().startsWith(typed)) + (kind === "entry" ? 2 : 0);
    active = -1;
    draw(typed && document.activeElement === input ? known.filter(fits).sort((a, b) => rank(a) - rank(b)).slice(0, MOST_OFFERS) : []);
  }

  function accept(text) {
    input.setRangeText(text, input.selectionStart - word().length, input.selectionStart, "end");
    draw([]);
  }

  input.oninput = (event) => (event.inputType || input.value ? offer() : onChange(input));
  input.onblur = () => {
    draw([]);
    onChange(input);
  };
  input.onkeydown = (event) => {
    const stride = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (stride && offers.length) {
      active = (Math.max(active, -stride > 0 ? 0 : -1) + stride + offers.length) % offers.length;
      draw(offers);
    } else if (offers.length && (event.key === "Tab" || (event.key === "Enter" && active >= 0))) accept(offers[Math.max(active, 0)][0]);
    else if (event.key === "Escape") offers.length ? draw([]) : input.blur();
    else if (event.key === "Enter") {
      draw([]);
      onChange(input, true);
    } else return;
    event.preventDefault();
  };
  return Object.assign(box("query", input, list), { input });
}
