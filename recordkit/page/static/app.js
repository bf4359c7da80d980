// Chooses the view from the URL, and keeps it up to date with a live run.
//
// A view has a `node` and `update(state, contents, labeller)`. It may have `turn(stride)` for J and K, `back()` for
// Escape, `openFocused()` for Enter, `onKey(event)` for other keys, and `leave()`. labels.js says what a view needs
// in order to take labels.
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
// Maps a tab's name to its view, with the state, scroll position and focus that the user left it with.
const tabs = new Map();
let [active, contents, labeller, generation, chosenRuns] = [null, null, null, 0, undefined];

/** Puts the named view on the page. A tab's view is made once, and an episode's whenever its identity changes. */
function enter(name, state) {
  const { rec, id, rec2, id2, a, scene } = state;
  const identity =
    name === "episode" ? JSON.stringify([rec, id, rec2, id2, a, scene, cameraOf(contents.root, state)]) : name;
  if (active?.identity !== identity) {
    if (active) Object.assign(active, { scroll: scrollY, focus: document.activeElement }).view.leave?.();
    active = tabs.get(name) ?? { identity, view: VIEWS[name](state, contents), scroll: 0 };
    if (name in TABS) tabs.set(name, active);
    arrange(main, [failure, notes, active.view.node]);
    document.body.dataset.view = name;
    scrollTo(0, active.scroll);
    if (active.view.node.contains(active.focus)) active.focus.focus({ preventScroll: true });
  }
  active.state = state;
  if (RUN_TABS.includes(name)) chosenRuns = state.runs ?? state.run;
  const current = name !== "episode" ? name : state.a ? "compare" : "episodes";
  for (const tab of links) tab.ariaCurrent = tab.dataset.view === current ? "page" : null;
  if (contents.mayEdit) labeller ??= new Labeller(contents.root, () => active.view);
  arrange(document.querySelector("footer"), labeller && active.view.labelTarget ? [labeller.node] : []);
}

/** The state that a click on a tab opens: the one it was left in. The tabs that show runs share the chosen runs. */
function tabState(view) {
  const leftState = tabs.get(view)?.state;
  if (view === "episodes") return { view, rec: currentState().rec, ...leftState, rec2: undefined, id2: undefined };
  return { ...leftState, view, ...(RUN_TABS.includes(view) && { run: undefined, runs: chosenRuns }) };
}

/** Shows the state in the URL and polls for new data, until the next navigation starts another such loop. */
async function follow() {
  const ownGeneration = ++generation;
  abortRequests();
  fill(failure);
  for (let isFirst = true; ownGeneration === generation; isFirst = false) {
    const started = performance.now();
    try {
      if (!contents || !isFirst) contents = await ask("contents");
      if (ownGeneration !== generation) return;
      const state = currentState();
      if (!Object.hasOwn(VIEWS, state.view)) {
        state.view = contents.recordings.length || !contents.runs.length ? "episodes" : "curves";
        history.replaceState(null, "", link(state));
      }
      if (isFirst || !active) enter(state.view, state);
      fill(document.getElementById("root"), contents.root);
      fill(notes, state.view !== "episode" && contents.notes.map(note));
      if (isFirst || !document.hidden) await active.view.update(state, contents, labeller);
      if (ownGeneration === generation) fill(failure);
    } catch (error) {
      if (ownGeneration === generation && !isAborted(error) && !isOffline(error)) fill(failure, problem(error.message));
    }
    // A view that is slow to load is polled less often, so that it takes little CPU time from training.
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
  if (!active || isTyping(event)) return;
  const key = event.key.toLowerCase();
  if (STRIDES.has(key)) inOrder(() => active.view.turn?.(STRIDES.get(key)));
  else if (key === "enter" && event.target.matches("body, .results tbody a, .tile")) {
    event.preventDefault();
    inOrder(() => active.view.openFocused?.());
  } else if (key === "escape") inOrder(() => active.view.back?.());
  else if (!(active.view.labelTarget && labeller?.onKey(event, key))) active.view.onKey?.(event);
}

const links = Object.entries(TABS).map(tab);
fill(document.querySelector("nav"), links);
startThemes();
history.scrollRestoration = "manual";
addEventListener("keydown", onKey);
addEventListener("popstate", follow);
addEventListener("remembered", () => {
  if (active?.state?.view === currentState().view) active.state = currentState();
});
follow();
