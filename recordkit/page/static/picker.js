// Chooses the series of a plot, among every entry of every key.
import { box, button, checkbox, el, fill, muted, upTo } from "./common.js";
import { entryCount, entryName, fullName } from "./keys.js";
import { number } from "./numbers.js";
import { entriesOf, isPlottable, toggled } from "./series.js";

const [SHOWN_AT_FIRST, SHOWN_IN_SEARCH] = [24, 200];

/** `plot` has `parts`, and `choose(parts)` to change them. */
export function picker(keys, plot, onClose) {
  const search = el("input", {
    type: "search",
    ariaLabel: "Find a series",
    placeholder: "Find a key, a name or an index",
    oninput: () => draw(),
  });
  const list = box("choices");
  let boxes = [];
  const isRepeat = (key) => key.isResult && keys.has(key.name.slice("next/".length));
  const unfolded = new Set();

  function syncCheckboxes() {
    for (const [{ input }, key, entry] of boxes) {
      const part = plot.parts.find((part) => part.name === key.name);
      input.checked =
        Boolean(part) && (!part.entries || (entry !== undefined && entriesOf(part, keys).includes(entry)));
      input.indeterminate = entry === undefined && Boolean(part?.entries);
    }
  }

  function option(label, key, entry) {
    const node = checkbox(label, false, () => {
      plot.choose(toggled(plot.parts, key, entry, keys));
      syncCheckboxes();
    });
    node.input.ariaLabel = entry === undefined ? key.name : fullName(key, entry);
    boxes.push([node, key, entry]);
    return node;
  }

  function group(key) {
    const words = search.value.toLowerCase().match(/[^\s[\]]+/g) ?? [];
    const count = entryCount(key);
    const entryWords = words.filter((word) => !key.name.toLowerCase().includes(word));
    const fits = (entry) =>
      entryWords.every((word) => String(entry) === word || entryName(key, entry).toLowerCase().includes(word));
    const entries = count > 1 ? upTo(count).filter(fits) : [];
    if (entryWords.length && !entries.length) return null;
    const most = entryWords.length || unfolded.has(key) ? SHOWN_IN_SEARCH : count > SHOWN_AT_FIRST ? 0 : SHOWN_AT_FIRST;
    const unfold = () => unfolded.add(key) && draw();
    const more =
      entries.length > most &&
      (most
        ? muted(`and ${number(entries.length - most)} more: search for them`)
        : button(`${number(count)} entries…`, unfold, { className: "link" }));
    return el(
      "div",
      {},
      option(el("b", {}, key.name), key),
      box(
        "entries",
        entries.slice(0, most).map((entry) => option(entryName(key, entry), key, entry)),
        more,
      ),
    );
  }

  function draw() {
    boxes = [];
    const groups = [...keys.values()]
      .filter(isPlottable)
      .sort((a, b) => isRepeat(a) - isRepeat(b))
      .map(group)
      .filter(Boolean);
    fill(list, groups.length ? groups : muted("Nothing has that name."));
    syncCheckboxes();
  }

  draw();
  const node = box("picker", box("bar", search, button("Done", onClose)), list);
  node.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    onClose();
  };
  return node;
}
