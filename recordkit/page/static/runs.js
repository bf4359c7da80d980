// Chooses runs, for the pages that show several, and gives each run a colour that it keeps.
import { colour } from "./colours.js";
import { arrange, box, button, checkbox, el, empty, fill, note, store, stored, swatch } from "./common.js";
import { shortener } from "./names.js";
import { change, joined, lines, remember } from "./navigation.js";

const [CHOSEN_AT_FIRST, NAME_CHARACTERS] = [20, 26];
export const runName = (run) => (run === "." ? "This run" : run);

export class RunChooser {
  /** `body` is the rest of the page. */
  constructor(...body) {
    this.chosen = [];
    this.order = [];
    this.groupColours = new Map();
    this.rows = new Map();
    this.list = box("run-list");
    this.body = box("run-body", ...body);
    this.messages = el("div");
    this.search = el("input", {
      type: "search",
      ariaLabel: "Find runs",
      placeholder: "Find runs",
      oninput: () => this.applySearch(),
    });
    const matchingRuns = () => [...this.rows].filter(([, row]) => !row.hidden).map(([run]) => run);
    const tools = box(
      "bar",
      el("h3", {}, "Runs"),
      button("All", () => this.choose(matchingRuns()), { className: "quiet push" }),
      button("None", () => this.choose([]), { className: "quiet" }),
    );
    this.panel = box("card runs", tools, this.search, this.list);
    this.node = el("div", {}, this.messages, box("with-runs", this.panel, this.body));
  }

  choose(runs) {
    change({ runs: joined(runs), run: undefined, page: undefined });
  }

  applySearch() {
    for (const [run, row] of this.rows) row.hidden = !run.toLowerCase().includes(this.search.value.toLowerCase());
  }

  colourOf(run) {
    return this.groupColours.get(run) ?? colour(this.order.indexOf(run));
  }

  nameOf(run) {
    return this.shortName(runName(run));
  }

  /** While runs are grouped, each has the colour of its group. */
  recolour(groupColours) {
    this.groupColours = groupColours;
    for (const [run, row] of this.rows) row.querySelector("i").style.background = this.colourOf(run);
  }

  /** Returns whether there are any runs. A chosen run that is gone stays chosen, so that the page can report it. */
  update(state, { runs, root }) {
    // A run's colour follows from when this browser first saw it, so a new run recolours no other.
    const seen = JSON.parse(stored(`runs ${root}`) ?? JSON.stringify(this.order));
    this.known = [...new Set([...runs, ...(this.known ?? [])])].sort();
    this.chosen = lines(state.runs ?? state.run) ?? this.known.slice(0, CHOSEN_AT_FIRST);
    // A new run could displace one of the runs that are chosen by default, so the URL must name them.
    if (!(state.runs ?? state.run) && this.known.length > CHOSEN_AT_FIRST) remember({ runs: joined(this.chosen) });
    const listed = [...new Set([...runs, ...this.chosen])].sort();
    this.shortName = shortener(listed.map(runName), NAME_CHARACTERS);
    this.order = [...new Set([...seen, ...listed])];
    if (this.order.length > seen.length) store(`runs ${root}`, JSON.stringify(this.order));
    const row = (run) => {
      const toggle = (isOn) =>
        this.choose([...this.rows.keys()].filter((other) => (other === run ? isOn : this.chosen.includes(other))));
      return checkbox([swatch(this.colourOf(run)), el("span")], false, toggle, { title: run });
    };
    this.rows = new Map(listed.map((run) => [run, this.rows.get(run) ?? row(run)]));
    for (const [run, node] of this.rows) {
      node.input.checked = this.chosen.includes(run);
      node.querySelector("span").textContent = this.nameOf(run);
    }
    arrange(this.list, [...this.rows.values()]);
    this.applySearch();
    this.panel.hidden = listed.length < 2 && this.chosen.length === listed.length;
    this.search.hidden = listed.length < 8;
    this.body.hidden = !listed.length;
    const partialNote =
      listed.length > CHOSEN_AT_FIRST &&
      this.chosen.length < listed.length &&
      note(`${this.chosen.length} of ${listed.length} runs are shown. Tick the others in the list, or choose All.`);
    const advice = "Curves, clips and media belong to a run. View the folder that a logger writes to, or one above it.";
    fill(this.messages, partialNote, !listed.length && empty("No run here", advice));
    return listed.length > 0;
  }
}
