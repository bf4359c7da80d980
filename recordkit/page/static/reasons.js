// What is known of the episodes that a filter picks: their share over training, and what sets them apart.
import { Axis, Chart } from "./chart.js";
import { colour } from "./colours.js";
import { box, button, el, fill, muted, problem, whenChanged } from "./common.js";
import { Lines } from "./lines.js";
import { change } from "./navigation.js";
import { number, plural } from "./numbers.js";
import { ask, isMistake, slowly } from "./server.js";

const percent = (share) => `${Math.round(100 * share)}%`;

export class Reasons {
  chart = new Chart(new Axis({ name: "shareRange" }), { label: "Share by step" });
  share = box(
    "share",
    el("h3", {}, "Their share over training, in %"),
    this.chart.node,
    el("p", { className: "muted" }, "Of the finished episodes, with 95% intervals."),
  );
  list = box("reasons");
  node = box("card", this.list, this.share);
  // What the list was drawn for: the recording, the filter, and whether the user asked for reasons.
  listIdentity = null;
  refreshShare = whenChanged(
    () => slowly(() => ask("rate", this.selection)),
    (rate) => this.drawShare(rate),
  );

  /** @param {import("./navigation.js").State} state */
  async update({ rec, where, why }) {
    this.node.hidden = !where;
    if (!where) return;
    if (rec !== this.selection?.rec || where !== this.selection?.where) {
      this.share.hidden = true;
      this.refreshShare.forget();
    }
    this.selection = { rec, where };
    this.chart.axis.followUrl();
    await Promise.all([this.refreshShare(), this.drawList(why)]);
  }

  drawShare({ steps, share, low, high, episodes }) {
    const [y, bottom, top] = [share, low, high].map((values) => values.map((value) => 100 * value));
    const detail = (index) =>
      `of ${plural(episodes[index], "episode")} around step ${number(Math.round(steps[index]))}; ${percent(low[index])} to ${percent(high[index])}`;
    const line = {
      label: "share",
      colour: colour(7),
      x: steps,
      y,
      low: bottom,
      high: top,
      text: (index) => percent(share[index]),
      detail,
    };
    const margin = (steps.at(-1) - steps[0]) / 50;
    this.share.hidden = !steps.length;
    this.chart.axis.whole = [steps[0] - margin, steps.at(-1) + margin];
    this.chart.show(new Lines([line], { height: 110 }));
  }

  /** The search takes seconds, so it is not repeated as a live run grows. */
  async drawList(isAsked) {
    const identity = JSON.stringify([this.selection, isAsked]);
    if (identity === this.listIdentity) return;
    this.listIdentity = identity;
    if (!isAsked)
      return fill(
        this.list,
        button("What sets these apart?", () => change({ why: 1 })),
      );
    const title = el("h3", {}, "What sets these apart?");
    fill(this.list, title, muted(el("progress"), " Searching…"));
    try {
      const reasons = await ask("reasons", this.selection);
      if (identity === this.listIdentity)
        fill(this.list, title, reasons.map(reasonRow), el("p", { className: "muted" }, basis(reasons[0])));
    } catch (error) {
      if (identity !== this.listIdentity) return;
      if (isMistake(error)) fill(this.list, title, problem(error.message));
      else this.listIdentity = null;
    }
  }
}

function reasonRow({ query, precision, recall }) {
  const filter = button(el("code", {}, query), () => change({ where: query, why: undefined, page: undefined }), {
    className: "link",
    title: "Make this the filter",
  });
  return box(
    "reason",
    filter,
    muted(
      `${percent(precision)} of those it picks are in the selection, and it finds ${percent(recall)} of the selection`,
    ),
  );
}

function basis(reason) {
  if (!reason) return "Nothing holds up on episodes that the search did not see.";
  return `Tested on ${plural(reason.tested, "episode")} that the search did not see, of which ${percent(reason.base_rate)} are in the selection.`;
}
