// The values of one step, each key in its own shape.
import { box, button, el, fill, muted, styled, upTo } from "./common.js";
import {
  entryCount,
  entryName,
  entryShape,
  entryText,
  entryValue,
  fullName,
  isChoice,
  sizeOf,
  widthOf,
} from "./keys.js";
import { exact, number, plural } from "./numbers.js";
import { TOTALS } from "./steps.js";

const [PAGE_ENTRIES, FEW, MANY] = [512, 12, 160];
const FLAGS = ["done", "terminated", "truncated"];
// What the user has opened or closed stays so from one episode to the next.
const isOpen = new Map();

/** Shows one key, or several together. `slots` has a [key, entry, show(value)] for each entry on the screen. */
class Block {
  constructor(keys, onPlot) {
    this.keys = keys;
    this.onPlot = onPlot;
    this.first = 0;
    this.slots = [];
    this.node = el("div", { className: "block" });
    this.node.dataset.key = keys.map((key) => key.name).join(" ");
    this.count = keys.reduce((sum, key) => sum + entryCount(key), 0);
  }

  /**
   * An element that shows one entry, and plots it when it is clicked.
   * @param {"span" | "td"} tag
   */
  cell(key, entry, tag = "span") {
    const node = el(tag, { className: "value", onclick: () => this.onPlot(key, entry) });
    let latest = null;
    node.onpointerenter = () =>
      (node.title = `${fullName(key, entry)}${latest === null ? "" : ` = ${exact(latest, key.type)}`}\nClick to plot it`);
    this.slots.push([
      key,
      entry,
      (value) => {
        latest = value;
        node.textContent =
          value === null ? "missing" : entryText(key, value, entryCount(key) > 1 || this.keys.length > 1 ? 4 : 6);
        node.className = `value ${value === null ? "muted" : !Number.isFinite(Number(value)) ? "alarm" : key.kind === "flag" ? (value ? "on" : "muted") : ""}`;
      },
    ]);
    return node;
  }

  /** A bar whose length is its entry's share of the largest in the block, or of `full`. */
  bar(key, entry, full) {
    const node = el("i");
    this.slots.push([
      key,
      entry,
      (value) => {
        const share = Number.isFinite(value) ? Math.abs(value) / (full ?? this.largest) || 0 : 0;
        styled(node, { width: `${100 * share}%` }).className = value < 0 ? "negative" : "";
      },
    ]);
    return el("span", { className: "meter" }, node);
  }

  /** Returns a function that shows what it has loaded. */
  async load(steps, row, later) {
    const range = (key) => [
      this.first * widthOf(key),
      Math.min(this.first + PAGE_ENTRIES, entryCount(key)) * widthOf(key),
    ];
    const [slots, first] = [this.slots, this.first];
    const loaded = slots.length
      ? await Promise.all(this.keys.map((key) => steps.at(key, row, ...range(key), later)))
      : [];
    return () => {
      const values = slots.map(([key, entry]) => {
        const stored = loaded[this.keys.indexOf(key)];
        return stored === null || key.kind === "text"
          ? stored
          : entryValue(key, stored, (entry - first) * widthOf(key));
      });
      this.largest = values.reduce(
        (most, value) => (Number.isFinite(value) ? Math.max(most, Math.abs(value)) : most),
        0,
      );
      for (const [index, [, , show]] of slots.entries()) show(values[index]);
    };
  }

  /** Makes the block foldable. `build()` returns its body, and is called on opening and for each page of a wide key. */
  fold(title, opensAtFirst, build, onChange) {
    const name = this.node.dataset.key;
    const body = el("div");
    const rebuild = () => {
      this.slots = [];
      const turn = (label, to) =>
        button(label, () => this.reveal(to), { disabled: to < 0 || to >= this.count, className: "quiet" });
      const last = Math.min(this.first + PAGE_ENTRIES, this.count);
      const pager =
        this.count > PAGE_ENTRIES &&
        box("bar", turn("‹", this.first - 1), muted(`${number(this.first)} to ${number(last - 1)}`), turn("›", last));
      fill(body, details.open && [pager, build()]);
    };
    const summary = el(
      "summary",
      {},
      el("span", { className: "name" }, title),
      muted(` ${plural(this.count, "value")}`),
    );
    const details = el("details", { open: isOpen.get(name) ?? opensAtFirst }, summary, body);
    const setOpen = (open) => {
      details.open = open;
      isOpen.set(name, open);
      rebuild();
      onChange();
    };
    summary.onclick = (event) => {
      event.preventDefault();
      setOpen(!details.open);
    };
    this.reveal = (entry) => {
      this.first = entry - (entry % PAGE_ENTRIES);
      setOpen(true);
    };
    rebuild();
    fill(this.node, details);
    return this;
  }

  entries(key) {
    return upTo(Math.min(this.first + PAGE_ENTRIES, entryCount(key)), this.first);
  }
}

const nameOf = (text) => el("span", { className: "name", title: text }, text);
const scrolling = (...rows) => box("scroll", el("table", {}, rows));

function singleValue(block, key, title) {
  if (key.kind !== "text") return fill(block.node, box("pair", nameOf(title), block.cell(key, 0)));
  const node = el("span", { className: "text" });
  block.slots.push([key, 0, (text) => (node.textContent = text ?? "missing")]);
  return fill(block.node, box("pair", nameOf(title), node));
}

function bars(block, items, full) {
  return box(
    "meters",
    items.map(([key, entry, name]) => [nameOf(name), block.bar(key, entry, full), block.cell(key, entry)]),
  );
}

/** A row for each agent, or for each index of the first axis. */
function matrix(block, key) {
  const width = entryCount(key) / entryShape(key)[0];
  const withRowNames = { ...key, rows: key.rows ?? upTo(key.shape[0]).map(String) };
  const heading = (entry) => el("th", {}, entryName(withRowNames, entry, { withAgent: false }));
  const cell = (entry) =>
    key.kind === "probabilities"
      ? el("td", {}, block.cell(key, entry), block.bar(key, entry, 1))
      : block.cell(key, entry, "td");
  const row = (name, index) =>
    el("tr", {}, el("th", { className: "name" }, name), upTo((index + 1) * width, index * width).map(cell));
  return scrolling(el("tr", {}, el("th"), upTo(width).map(heading)), withRowNames.rows.map(row));
}

function vector(block, key) {
  const entries = block.entries(key);
  if (entryShape(key).filter((side) => side > 1).length > 1 && entryCount(key) <= PAGE_ENTRIES)
    return matrix(block, key);
  const hasBars = key.kind === "probabilities" || (["reward", "term"].includes(key.role) && key.names);
  if (hasBars) {
    const items = entries.map((entry) => [key, entry, entryName(key, entry)]);
    return bars(block, items, key.kind === "probabilities" ? 1 : undefined);
  }
  const isNamed = key.rows || (key.names && !isChoice(key));
  return box(
    `cells ${isNamed ? "named" : ""}`,
    entries.map((entry) => box("pair", nameOf(entryName(key, entry)), block.cell(key, entry))),
  );
}

/** Shows a chip for each flag that is true. */
function flags(block, titleOf) {
  const chips = block.keys.map((key) =>
    el("span", { className: "chip", onclick: () => block.onPlot(key, 0) }, el("span", {}, titleOf(key))),
  );
  const none = muted("none is true");
  block.slots = block.keys.map((key, index) => [
    key,
    0,
    (value) => {
      chips[index].hidden = !value;
      none.hidden = chips.some((chip) => !chip.hidden);
    },
  ]);
  const name = el("span", { title: block.keys.map(titleOf).join(", ") }, "flags");
  return fill(block.node, box("pair", name, box("chips", chips, none)));
}

/** Keys with one entry for each of the same agents, side by side. */
function agentTable(block, titleOf) {
  const short = (key) => titleOf(key).split("/").at(-1);
  const heading = (key) =>
    el(
      "th",
      { title: key.name },
      block.keys.filter((other) => short(other) === short(key)).length > 1 ? titleOf(key) : short(key),
    );
  const row = (name, index) =>
    el(
      "tr",
      {},
      el("th", { className: "name" }, name),
      block.keys.map((key) => block.cell(key, index, "td")),
    );
  return scrolling(el("tr", {}, el("th"), block.keys.map(heading)), block.keys[0].rows.map(row));
}

/** Groups keys into blocks. A block starts unfolded if it has at most `limit(key)` values. */
function blocksOf(keys, titleOf, limit, onPlot, onChange) {
  const groupOf = (key) => {
    const count = entryCount(key);
    const fitsTable = count <= PAGE_ENTRIES && count * keys.length <= PAGE_ENTRIES * 8;
    if (key.rows?.length === count && fitsTable) return `agents ${key.rows}`;
    if (sizeOf(key) !== 1) return key;
    if (key.role === "term" && key.kind === "number") return "terms";
    return key.kind === "flag" ? "flags" : key;
  };
  return [...Map.groupBy(keys, groupOf)].map(([group, members]) => {
    const [block, [key]] = [new Block(members, onPlot), members];
    if (group === "terms") {
      const items = members.map((member) => [member, 0, titleOf(member)]);
      fill(block.node, bars(block, items));
    } else if (group === "flags") flags(block, titleOf);
    else if (group !== key) {
      const title =
        members.length > 1 ? members.map((member) => titleOf(member).split("/").at(-1)).join(", ") : titleOf(key);
      block.fold(title, block.count <= Math.max(...members.map(limit)), () => agentTable(block, titleOf), onChange);
      block.count = entryCount(key);
    } else if (key.kind === "text" || entryCount(key) === 1) singleValue(block, key, titleOf(key));
    else block.fold(titleOf(key), block.count <= limit(key), () => vector(block, key), onChange);
    return block;
  });
}

export class Values {
  /** `onChange` is called when other values are to be shown, and `onPlot(key, entry)` for a click on one. */
  constructor(steps, onPlot, onChange) {
    this.steps = steps;
    const keys = [...steps.keys.values()].filter((key) => key.kind === "text" || sizeOf(key));
    const isFlag = (key) => FLAGS.includes(key.name.split("/").at(-1));
    const titleOf = (key) => (key.isResult ? key.name.slice("next/".length) : key.name);
    const section = (chosen, limit) => {
      const rank = (key) => ["action", "reward", "term"].concat(key.role).indexOf(key.role) + (isFlag(key) ? 0 : 0.5);
      const sorted = chosen.toSorted((a, b) => rank(a) - rank(b));
      const blocks = blocksOf(sorted, titleOf, limit, onPlot, onChange);
      const heading = el("h4");
      const nodes = blocks.map((block) => block.node);
      return { blocks, heading, node: el("section", {}, heading, nodes) };
    };
    const seen = keys.filter((key) => key.role === "observation" && !isFlag(key));
    const results = keys.filter((key) => key.isResult);
    this.sections = {
      arrival: section(
        results.filter((key) => isFlag(key) || !steps.keys.has(titleOf(key)) || key.role !== "observation"),
        () => MANY,
      ),
      seen: section(
        seen.filter((key) => !key.isResult),
        () => FEW,
      ),
      action: section(
        keys.filter((key) => !key.isResult && key.role !== "observation"),
        (key) => (key.role === "action" ? MANY : 2 * FEW),
      ),
      // In a thinned episode, the step that this one reaches may not be stored.
      result: section(results, (key) => (key.role === "observation" && !isFlag(key) ? 0 : MANY)),
      last: section(
        seen.filter((key) => key.isResult && steps.keys.has(titleOf(key))),
        () => FEW,
      ),
    };
    this.headline = box("headline");
    this.node = box(
      "values",
      this.headline,
      Object.values(this.sections).map((section) => section.node),
    );
  }

  /** Unfolds a key at the page that has an entry. */
  reveal(name, entry) {
    const names = [name, name.replace(/^next\//, "")];
    const blocks = Object.values(this.sections).flatMap((section) => section.blocks);
    this.revealed = blocks.filter((block) => block.keys.some((key) => names.includes(key.name)));
    for (const block of this.revealed) block.reveal?.(entry);
  }

  /** Returns a function that shows what it has loaded. */
  async load(position, later) {
    const { steps, sections } = this;
    const [step, isEnd] = [steps.withEnd[position], position === steps.count];
    const follows = position > 0 && steps.withEnd[position - 1] === step - 1;
    const ownSections = isEnd
      ? [sections.last]
      : [sections.seen, sections.action, steps.withEnd[position + 1] !== step + 1 && sections.result];
    const shown = steps.count ? [follows && sections.arrival, ...ownSections].filter(Boolean) : [];
    const row = Math.min(position, steps.count - 1);
    const loads = shown.flatMap((section) =>
      section.blocks.map((block) => block.load(steps, section === sections.arrival ? position - 1 : row, later)),
    );
    const [totals, ...showFunctions] = await Promise.all([
      steps.count ? steps.at(TOTALS, follows ? position - 1 : row, 0, 2, later) : null,
      ...loads,
    ]);
    return () => {
      for (const show of showFunctions) show();
      for (const section of Object.values(sections))
        section.node.hidden = !section.blocks.length || !shown.includes(section);
      sections.arrival.heading.textContent = `On reaching step ${number(step)}`;
      sections.seen.heading.textContent = `Seen at step ${number(step)}`;
      sections.action.heading.textContent = `Action at step ${number(step)}`;
      sections.result.heading.textContent = `Result, on reaching step ${number(step + 1)}`;
      sections.last.heading.textContent = "Seen at the end";
      fill(this.headline, el("b", {}, `Step ${number(step)}`), arrival(step, totals, follows));
      this.scrollToRevealed();
    };
  }

  scrollToRevealed() {
    const block = this.revealed?.find((block) => block.node.checkVisibility());
    this.revealed = null;
    (block?.node.querySelector(".alarm") ?? block?.node)?.scrollIntoView({ block: "nearest" });
  }
}

/** Says how a step was reached. As in a picture's caption, the reward is the one that came with the step's picture. */
function arrival(step, totals, follows) {
  if (!step || !totals) return muted(step ? "" : "the start");
  if (follows) return muted(`reached with reward ${number(totals[0], 4)}, return ${number(totals[1])}`);
  return Number.isFinite(totals[0]) && muted(`reached with return ${number(totals[1] - totals[0])}`);
}
