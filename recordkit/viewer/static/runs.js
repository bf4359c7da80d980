// A run's clips in step order, and the scalar curves of runs overlaid.
import { chart } from "./chart.js";
import { ask, box, choice, el, empty, fill, go, muted, number, pager, problem, query, whenChanged } from "./common.js";

const MAX_CHARTS = 30;
const runName = (run) => (run === "." ? "This run" : run);

function lacksRuns(main, contents) {
  if (!contents.runs.length) fill(main, empty("No run here", "Clips and curves belong to a run. View the folder that the logger writes to."));
  return !contents.runs.length;
}

export function clipsView(main, state, contents) {
  if (lacksRuns(main, contents)) return;
  state = { ...state, view: "clips", run: state.run ?? contents.runs[0] };
  const [tags, body] = [el("span"), el("div")];
  const runs = contents.runs.map((run) => [run, runName(run)]);
  fill(main, box("bar", choice("Run", runs, state.run, (run) => go({ view: "clips", run })), tags), body);
  const [tiles, below, cards] = [box("tiles"), el("div"), new Map()];

  function card(clip) {
    const video = el("video", { controls: true, loop: true, muted: true, preload: "metadata" });
    video.onerror = () => video.replaceWith(problem(`This browser cannot play ${clip.file}. It may be damaged, or lossless.`));
    if (!clip.problem) video.src = `clip?${query({ file: clip.file })}`;
    const facts = [`step ${number(clip.step)}`, clip.total_reward !== null && `return ${number(clip.total_reward)}`, clip.reason, clip.drawn && "drawn afterwards"];
    return box("card", box("bar", el("h3", {}, clip.name), muted(facts.filter(Boolean).join(" · "))), clip.problem ? problem(clip.problem) : video);
  }

  function draw(data) {
    fill(tags, choice("Name", [["", "All clips"], ...data.names], state.tag ?? "", (tag) => go({ ...state, tag, page: undefined })));
    if (!data.matching) return fill(body, empty("No clips yet", "Add a VideoRecorder with this run's logger. A clip appears when its episode ends."));
    // Cards are kept, so that a new clip doesn't interrupt one that is playing.
    const nodes = data.cards.map((clip) => cards.get(clip.file) ?? cards.set(clip.file, card(clip)).get(clip.file));
    nodes.forEach((node, index) => tiles.children[index] === node || tiles.insertBefore(node, tiles.children[index] ?? null));
    while (tiles.children.length > nodes.length) tiles.lastChild.remove();
    fill(below, pager(data, state));
    if (!tiles.isConnected) fill(body, box("stack", tiles, below));
  }

  return { update: whenChanged(() => ask("clips", { run: state.run, tag: state.tag, page: state.page }), draw) };
}

export function curvesView(main, state, contents) {
  if (lacksRuns(main, contents)) return;
  state = { ...state, view: "curves" };
  const chosen = state.runs?.split("\n").filter(Boolean) ?? contents.runs.slice(0, 6);
  const filter = el("input", { type: "search", ariaLabel: "Filter", placeholder: "Filter by name", value: state.name ?? "" });
  filter.onchange = () => go({ ...state, name: filter.value });
  const switches = contents.runs.map((run) => {
    const others = chosen.includes(run) ? chosen.filter((each) => each !== run) : [...chosen, run];
    const onchange = () => go({ ...state, runs: others.join("\n") || "\n" });
    return el("label", {}, el("input", { type: "checkbox", checked: chosen.includes(run), onchange }), ` ${runName(run)}`);
  });
  const body = el("div");
  const onchange = () => go({ ...state, latest: state.latest ? undefined : "1" });
  const latest = el("label", { hidden: true }, el("input", { type: "checkbox", checked: !!state.latest, onchange }), " Hide what a restart repeated");
  fill(main, box("bar", filter, switches.length > 1 && switches, latest), body);

  async function load() {
    const namesOf = await Promise.all(chosen.map((run) => ask("scalars", { run })));
    const names = [...new Set(namesOf.flat())].filter((name) => name.includes(state.name ?? "")).sort();
    const line = (run, name) =>
      ask("curve", { run, name, latest: state.latest }).then(
        (points) => ({ points, label: contents.runs.length > 1 ? runName(run) : "", colour: contents.runs.indexOf(run) }),
        (error) => ({ error: error.message }),
      );
    const lines = (name) => Promise.all(chosen.filter((_, i) => namesOf[i].includes(name)).map((run) => line(run, name)));
    const restarts = (await Promise.all(chosen.map((run) => ask("restarts", { run })))).flat();
    return { total: names.length, restarts, charts: await Promise.all(names.slice(0, MAX_CHARTS).map(async (name) => [name, await lines(name)])) };
  }

  function draw({ total, restarts, charts }) {
    latest.hidden = !restarts.length;
    if (!total) return fill(body, empty("No curves to show", "Choose a run, clear the filter, or log some scalars."));
    const cards = charts.map(([name, lines]) =>
      box(
        "card plot",
        el("h3", {}, name),
        lines.map((line) => line.error && problem(line.error)),
        chart({ lines: lines.filter((line) => line.points), restarts, height: 200 }),
      ),
    );
    return fill(body, box("tiles", cards), total > MAX_CHARTS && el("p", { className: "muted" }, `Showing ${MAX_CHARTS} of ${total}. Use the filter for the rest.`));
  }

  return { update: whenChanged(load, draw) };
}
