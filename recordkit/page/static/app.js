// Chooses the view from the URL, and keeps it up to date with a live run.
//
// A view has a `node` and `update(state, contents, labeller)`, and may have `turn(stride)` for J and K, `back()` for
// Escape, `openFocused()` for Enter, `onKey(event)` for other keys, and `leave()`. See labels.js for a view that takes labels.
import { clipsView } from "./clips.js";
import { arrange, el, fill, isTyping, note, problem, sleep, startThemes } from "./common.js";
import { compareView } from "./compare.js";
import { curvesView } from "./curves.js";
import { cameraOf, episodeView } from "./episode.js";
import { episodesView } from "./episodes.js";
import { Labeller } from "./labels.js";
import { mediaView } from "./media.js";
import { currentState, go, inOrder, link, STRIDES } from "./navigation.js";
import { abortRequests, ask, isAborted, isOffline } from "./server.js";

const VIEWS = {
  episodes: episodesView,
  episode: episodeView,
  compare: compareView,
  curves: curvesView,
  clips: clipsView,
  media: mediaView,
};
const TABS = { episodes: "Episodes", compare: "Compare", curves: "Curves", clips: "Clips", media: "Media" };
const RUN_TABS = ["curves", "clips", "media"];
const POLL_MILLISECONDS = 1500;
const main = document.querySelector("main");
const [failure, notes] = [el("div"), el("div")];
// By name: each tab's view, with the state, scroll position and focus that it was left with.
const tabs = new Map();
let [open, contents, labeller, generation, chosenRuns] = [null, null, null, 0, undefined];

function enter(name, state) {
  const identity =
    name === "episode"
      ? JSON.stringify([
          state.rec,
          state.id,
          state.rec2,
          state.id2,
          state.a,
          state.scene,
          cameraOf(contents.root, state),
        ])
      : name;
  if (open?.identity !== identity) {
    if (open) Object.assign(open, { scroll: scrollY, focus: document.activeElement }).view.leave?.();
    open = tabs.get(name) ?? { identity, view: VIEWS[name](state, contents), scroll: 0 };
    if (name in TABS) tabs.set(name, open);
    arrange(main, [failure, notes, open.view.node]);
    document.body.dataset.view = name;
    scrollTo(0, open.scroll);
    if (open.view.node.contains(open.focus)) open.focus.focus({ preventScroll: true });
  }
  open.state = state;
  if (RUN_TABS.includes(name)) chosenRuns = state.runs ?? state.run;
  const current = name !== "episode" ? name : state.a ? "compare" : "episodes";
  for (const tab of links) tab.ariaCurrent = tab.dataset.view === current ? "page" : null;
  if (contents.mayEdit) labeller ??= new Labeller(contents.root, () => open.view);
  arrange(document.querySelector("footer"), labeller && open.view.labelTarget ? [labeller.node] : []);
}

/** The tabs of runs share their choice of runs. */
function tabState(view) {
  const left = tabs.get(view)?.state;
  if (view === "episodes") return { view, rec: currentState().rec, ...left, rec2: undefined, id2: undefined };
  return { ...left, view, ...(RUN_TABS.includes(view) && { run: undefined, runs: chosenRuns }) };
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
      if (isFirst || !document.hidden) await open.view.update(state, contents, labeller);
      if (own === generation) fill(failure);
    } catch (error) {
      if (own === generation && !isAborted(error) && !isOffline(error)) fill(failure, problem(error.message));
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

function onKey(event) {
  if (!open || isTyping(event)) return;
  const key = event.key.toLowerCase();
  if (STRIDES.has(key)) inOrder(() => open.view.turn?.(STRIDES.get(key)));
  else if (key === "enter" && event.target.matches("body, .results tbody a, .tile")) {
    event.preventDefault();
    inOrder(() => open.view.openFocused?.());
  } else if (key === "escape") inOrder(() => open.view.back?.());
  else if (!(open.view.labelTarget && labeller?.onKey(event, key))) open.view.onKey?.(event);
}

const links = Object.entries(TABS).map(tab);
fill(document.querySelector("nav"), links);
startThemes();
history.scrollRestoration = "manual";
addEventListener("keydown", onKey);
addEventListener("popstate", follow);
addEventListener("remembered", () => {
  if (open?.state?.view === currentState().view) open.state = currentState();
});
follow();
