// Chooses runs, for the pages that show several, and gives each run a colour that it keeps.
import { colour } from "./colours.js";
import { arrange, box, button, checkbox, el, empty, fill, store, stored, swatch } from "./common.js";
import { change, joined, lines } from "./navigation.js";

const CHOSEN_AT_FIRST = 20;
export const runName = (run) => (run === "." ? "This run" : run);

export class RunChooser {
  /** `body` is the rest of the page. */
  constructor(...body) {
    Object.assign(this, { chosen: [], order: [], rows: new Map(), list: box("run-list"), body: box("run-body", ...body), lacking: el("div") });
    this.search = el("input", { type: "search", ariaLabel: "Find runs", placeholder: "Find runs", oninput: () => this.narrow() });
    const found = () => [...this.rows].filter(([, row]) => !row.hidden).map(([run]) => run);
    const tools = box("bar", el("h3", {}, "Runs"), button("All", () => this.choose(found()), { className: "quiet push" }), button("None", () => this.choose([]), { className: "quiet" }));
    this.panel = box("card runs", tools, this.search, this.list);
    this.node = el("div", {}, this.lacking, box("with-runs", this.panel, this.body));
  }

  choose(runs) {
    change({ runs: joined(runs), run: undefined, page: undefined });
  }

  narrow() {
    for (const [run, row] of this.rows) row.hidden = !run.toLowerCase().includes(this.search.value.toLowerCase());
  }

  colourOf(run) {
    return colour(this.order.indexOf(run));
  }

  /** Returns whether there are any runs. A chosen one that is gone stays chosen, and its page says so. */
  update(state, { runs, root }) {
    // A run's colour follows from when this browser first saw it, so a new run changes no other.
    const seen = JSON.parse(stored(`runs ${root}`) ?? JSON.stringify(this.order));
    this.chosen = lines(state.runs ?? state.run) ?? runs.slice(0, CHOSEN_AT_FIRST);
    const listed = [...new Set([...runs, ...this.chosen])];
    this.order = [...new Set([...seen, ...listed])];
    if (this.order.length > seen.length) store(`runs ${root}`, JSON.stringify(this.order));
    const row = (run) => {
      const toggle = (isOn) => this.choose([...this.rows.keys()].filter((each) => (each === run ? isOn : this.chosen.includes(each))));
      return checkbox([swatch(this.colourOf(run)), el("span", {}, runName(run))], false, toggle, { title: run });
    };
    this.rows = new Map(listed.map((run) => [run, this.rows.get(run) ?? row(run)]));
    for (const [run, { input }] of this.rows) input.checked = this.chosen.includes(run);
    arrange(this.list, [...this.rows.values()]);
    this.narrow();
    [this.panel.hidden, this.search.hidden, this.body.hidden] = [listed.length < 2 && this.chosen.length === listed.length, listed.length < 8, !listed.length];
    fill(this.lacking, !listed.length && empty("No run here", "Curves, clips and media belong to a run. View the folder that a logger writes to, or one above it."));
    return listed.length > 0;
  }
}
