// Chooses the view from the URL, and keeps it up to date with a live run.
//
// A view has a `node` and `update(state, contents)`, and may have `onKey(event)` and `leave()`.
import { clipsView } from "./clips.js";
import { arrange, el, fill, isTyping, note, problem, sleep, startThemes } from "./common.js";
import { curvesView } from "./curves.js";
import { episodeView } from "./episode.js";
import { episodesView } from "./episodes.js";
import { mediaView } from "./media.js";
import { currentState, go, link } from "./navigation.js";
import { abortRequests, ask, isAborted } from "./server.js";

const VIEWS = { episodes: episodesView, episode: episodeView, curves: curvesView, clips: clipsView, media: mediaView };
const TABS = { episodes: "Episodes", curves: "Curves", clips: "Clips", media: "Media" };
const POLL_MILLISECONDS = 1500;
const main = document.querySelector("main");
const [failure, notes] = [el("div"), el("div")];
// By name: each tab's view, with the state, scroll position and focus that it was left with.
const tabs = new Map();
let [open, contents, generation, chosenRuns] = [null, null, 0, undefined];

function enter(name, state) {
  const identity = name === "episode" ? link({ view: name, rec: state.rec, id: state.id, rec2: state.rec2, id2: state.id2 }) : name;
  if (open?.identity !== identity) {
    if (open) Object.assign(open, { scroll: scrollY, focus: document.activeElement }).view.leave?.();
    open = tabs.get(name) ?? { identity, view: VIEWS[name](state), scroll: 0 };
    if (name in TABS) tabs.set(name, open);
    arrange(main, [failure, notes, open.view.node]);
    document.body.dataset.view = name;
    scrollTo(0, open.scroll);
    if (open.view.node.contains(open.focus)) open.focus.focus({ preventScroll: true });
  }
  open.state = state;
  if (!name.startsWith("episode")) chosenRuns = state.runs ?? state.run;
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.dataset.view.startsWith(name) ? "page" : null;
}

/** The tabs of runs share their choice of runs. */
function tabState(view) {
  const left = tabs.get(view)?.state;
  if (view === "episodes") return { view, rec: currentState().rec, ...left, rec2: undefined, id2: undefined };
  return { ...left, view, run: undefined, runs: chosenRuns };
}

async function follow() {
  const own = ++generation;
  abortRequests();
  fill(failure);
  for (let isFirst = true; own === generation; isFirst = false) {
    const started = performance.now();
    try {
      if (!contents || !isFirst) contents = await ask("contents");
      if (own !== generation) return;
      const state = currentState();
      if (!Object.hasOwn(VIEWS, state.view)) {
        state.view = contents.recordings.length || !contents.runs.length ? "episodes" : "curves";
        history.replaceState(null, "", link(state));
      }
      if (isFirst || !open) enter(state.view, state);
      fill(document.getElementById("root"), contents.root);
      fill(notes, state.view !== "episode" && contents.notes.map(note));
      if (isFirst || !document.hidden) await open.view.update(state, contents);
      if (own === generation) fill(failure);
    } catch (error) {
      const isOffline = error instanceof TypeError && !document.getElementById("offline").hidden;
      if (own === generation && !isAborted(error) && !isOffline) fill(failure, problem(error.message));
    }
    // A slow page is asked for less often, which leaves the machine to the training.
    await sleep(Math.min(Math.max(POLL_MILLISECONDS, 4 * (performance.now() - started)), 30_000));
  }
}

function tab([view, title]) {
  const onclick = (event) => {
    node.href = link(tabState(view));
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(tabState(view));
  };
  const node = el("a", { href: link({ view }), onclick }, title);
  node.dataset.view = view;
  return node;
}

fill(document.querySelector("nav"), Object.entries(TABS).map(tab));
startThemes();
history.scrollRestoration = "manual";
addEventListener("keydown", (event) => isTyping(event) || open?.view.onKey?.(event));
addEventListener("popstate", follow);
addEventListener("remembered", () => (open.state = currentState()));
follow();
