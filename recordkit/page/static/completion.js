// A field for a query, which offers the names that fit the word being typed.
import { box, el, fill, muted } from "./common.js";

const MOST_OFFERS = 12;

/**
 * `names()` returns a promise of the possible completions, each as [text, kind].
 * `onChange(input, isEntered)` is called when the user presses Enter, clears the field or leaves it.
 */
export function queryField(label, placeholder, names, onChange) {
  const list = el("ul", { role: "listbox", id: `offers-${label.replaceAll(" ", "-")}`, hidden: true });
  const input = el("input", {
    type: "search",
    role: "combobox",
    ariaLabel: label,
    ariaExpanded: "false",
    placeholder,
    autocomplete: "off",
    spellcheck: false,
  });
  input.setAttribute("aria-controls", list.id);
  let [offers, active] = [[], -1];

  /** The part of the name `text` that is typed before the caret. It may have spaces or dashes, and may lack quotes. */
  function typedPart(text) {
    const before = input.value.slice(0, input.selectionStart);
    const starts = [...before.matchAll(/(?<![\p{L}\p{N}_./~[`'"])[\p{L}_`'"]/gu)].map((match) => match.index);
    const bare = (part) => part.toLowerCase().replaceAll(/[`'"]/g, "");
    return (
      starts.map((start) => before.slice(start)).find((part) => bare(part) && bare(text).includes(bare(part))) ?? ""
    );
  }

  function draw(newOffers) {
    offers = newOffers;
    const item = ([text, kind], index) => {
      const node = el("li", { role: "option", ariaSelected: index === active }, el("span", {}, text), muted(kind));
      node.onpointerdown = (event) => {
        event.preventDefault();
        accept(text);
      };
      return node;
    };
    fill(list, offers.map(item)).hidden = !offers.length;
    input.ariaExpanded = String(offers.length > 0);
  }

  async function offer() {
    const known = await names().catch(() => []);
    const longest = Math.max(1, ...known.map(([text]) => typedPart(text).length));
    const typed = input.value.slice(0, input.selectionStart).slice(-longest).toLowerCase();
    const fits = ([text, kind]) =>
      typedPart(text).length === longest && text.toLowerCase() !== typed && (kind !== "entry" || longest > 1);
    const rank = ([text, kind]) => Number(!text.toLowerCase().startsWith(typed)) + (kind === "entry" ? 2 : 0);
    active = -1;
    const matches = document.activeElement === input ? known.filter(fits) : [];
    draw(matches.sort((a, b) => rank(a) - rank(b)).slice(0, MOST_OFFERS));
  }

  function accept(text) {
    input.setRangeText(text, input.selectionStart - typedPart(text).length, input.selectionStart, "end");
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
      const from = stride < 0 ? Math.max(active, 0) : active;
      active = (from + stride + offers.length) % offers.length;
      draw(offers);
    } else if (offers.length && (event.key === "Tab" || (event.key === "Enter" && active >= 0)))
      accept(offers[Math.max(active, 0)][0]);
    else if (event.key === "Escape") offers.length ? draw([]) : input.blur();
    else if (event.key === "Enter") {
      draw([]);
      onChange(input, true);
    } else return;
    event.preventDefault();
  };
  return { node: box("query", input, list), input };
}
