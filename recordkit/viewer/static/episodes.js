// The episode table, beside return over training.
import { chart } from "./chart.js";
import { ask, box, button, choice, el, empty, fill, go, link, muted, number, pager, problem, whenChanged } from "./common.js";

const COLUMNS = [
  ["number", "Episode"],
  ["total_reward", "Return"],
  ["length", "Length"],
  ["end", "End"],
  ["env", "Env"],
  ["global_step", "Step"],
  ["worker", "Worker"],
];
const TEXT = { end: "text", worker: "text worker muted" };

export function episodesView(main, state, contents) {
  if (!contents.recordings.length) {
    fill(main, empty("No episodes here yet", 'Record some with env = recordkit.record(env, "runs/name"). This page will notice.'));
    return;
  }
  state = { ...state, view: "episodes", rec: state.rec ?? contents.recordings[0] };
  const { rec, sort = "-start_time", rec2, id2 } = state;
  // When an episode is waiting for another to be compared with, it goes first.
  const target = (id) => (id2 ? { view: "episode", rec: rec2, id: id2, rec2: rec, id2: id } : { view: "episode", rec, id });
  const filter = el("input", {
    type: "search",
    ariaLabel: "Filter",
    value: state.where ?? "",
    placeholder: "Filter, for example: return<0 and max(abs(action))>0.9 and label.verdict=slipped",
    onchange: () => go({ ...state, where: filter.value, page: undefined }),
  });
  const order = el("input", {
    type: "search",
    className: "order",
    ariaLabel: "Sort by",
    value: state.sort ?? "",
    placeholder: "Sort, for example: -max(action)",
    onchange: () => go({ ...state, sort: order.value.trim() || undefined, page: undefined }),
  });
  const [shortcuts, body] = [el("span"), el("div")];
  const recordings = contents.recordings.map((name) => [name, name === "." ? "This recording" : name]);
  fill(
    main,
    id2 && problem("Choose the episode to compare with, from any recording."),
    box("bar", choice("Recording", recordings, rec, (rec) => go({ view: "episodes", rec, rec2, id2 })), filter, order, shortcuts),
    body,
  );

  function heading([field, title]) {
    const arrow = { [field]: " ↑", [`-${field}`]: " ↓" }[sort] ?? "";
    const resort = () => go({ ...state, sort: sort === field ? `-${field}` : field, page: undefined });
    const ariaSort = arrow ? (sort === field ? "ascending" : "descending") : null;
    return el("th", { className: TEXT[field] ?? "", ariaSort }, button(title + arrow, resort, { className: "quiet" }));
  }

  function row(episode, columns) {
    const cells = columns.map(([field]) => {
      const text = number(episode[field] ?? "") + (field === "end" && episode.reason ? ` · ${episode.reason}` : "");
      const content = field === "number" ? el("a", { href: link(target(episode.id)) }, `#${text}`) : text;
      return el("td", { className: TEXT[field] ?? "", title: text }, content);
    });
    return el("tr", { onclick: (event) => event.target.closest("a") || go(target(episode.id)) }, cells);
  }

  function draw(data) {
    const open = (label, id, className) => button(label, () => go(target(id)), { disabled: !id, className });
    fill(shortcuts, open("Open worst", data.worst, "primary"), " ", open("Open best", data.best, ""));
    const problems = data.problems.map(problem);
    if (!data.matching) {
      const advice = data.total ? "Loosen or clear the filter." : "They appear here within a second or two of being recorded.";
      return fill(body, problems, empty(data.total ? "No episode matches" : "No episodes yet", advice));
    }
    const dots = data.points.map(([x, y, id]) => ({ x, y, title: `Return ${number(y)} at step ${number(x)}`, open: () => go(target(id)) }));
    const count = data.matching < data.total ? `${number(data.matching)} of ${number(data.total)}` : number(data.total);
    const columns = [...COLUMNS, ...data.columns];
    const rows = data.rows.map((episode) => row(episode, columns));
    const table = el("table", { className: "episodes" }, el("thead", {}, el("tr", {}, columns.map(heading))), el("tbody", {}, rows));
    const hint = dots.length < data.matching ? "The highest and lowest of each stretch. Click one to open it." : "Click a point to open it.";
    const lines = data.trend.length ? [{ label: "mean", points: data.trend, colour: 1 }] : [];
    return fill(
      body,
      problems,
      box(
        "split",
        box("stack", box("card scroll", el("h3", { id: "count" }, `${count} episodes`), table), pager(data, state)),
        box("card", box("bar", el("h3", {}, "Return by step"), muted(hint)), chart({ dots, lines, height: 380 })),
      ),
    );
  }

  const update = whenChanged(() => ask("episodes", { rec, sort, where: state.where, page: state.page }), draw);
  return { update };
}
