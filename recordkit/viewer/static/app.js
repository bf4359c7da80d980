// Chooses the view from the URL, and keeps it up to date with a live run.
import { ask, currentState, el, fill, link, problem } from "./common.js";
import { episodesView } from "./episodes.js";
import { playerView } from "./player.js";
import { clipsView, curvesView } from "./runs.js";

const VIEWS = { episodes: episodesView, episode: playerView, clips: clipsView, curves: curvesView };
const TABS = { episodes: "Episodes", clips: "Clips", curves: "Curves" };
const POLL_MILLISECONDS = 1500;
const main = document.querySelector("main");
let [view, generation] = [null, 0];

async function show() {
  const own = ++generation;
  const state = currentState();
  const [page, failure] = [el("div"), el("div")];
  let known;
  view?.leave?.();
  fill(main, failure, page);
  while (own === generation) {
    const started = performance.now();
    try {
      const contents = await ask("contents");
      if (own !== generation) return;
      const name = state.view in VIEWS ? state.view : contents.recordings.length || !contents.runs.length ? "episodes" : "curves";
      if (!known || (name !== "episode" && JSON.stringify(contents) !== known)) {
        known = JSON.stringify(contents);
        drawHeader(name, state, contents);
        view = VIEWS[name](page, state, contents);
      }
      if (!document.hidden || !page.dataset.isLoaded) await view?.update();
      page.dataset.isLoaded = true;
      fill(failure);
    } catch (error) {
      if (!(error instanceof TypeError && !document.getElementById("offline").hidden)) fill(failure, problem(error.message));
    }
    // A slow page is asked for less often, which leaves the machine to the training.
    await new Promise((resolve) => setTimeout(resolve, Math.max(POLL_MILLISECONDS, 4 * (performance.now() - started))));
  }
}

function drawHeader(name, state, contents) {
  const tab = ([view, title]) => el("a", { href: link({ view, rec: state.rec }), ariaCurrent: view.startsWith(name) ? "page" : null }, title);
  fill(document.querySelector("nav"), Object.entries(TABS).map(tab));
  fill(document.getElementById("root"), contents.root);
}

const { dataset } = document.documentElement;
dataset.theme = localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
document.getElementById("theme").onclick = () => {
  dataset.theme = localStorage.theme = dataset.theme === "dark" ? "light" : "dark";
};
addEventListener("hashchange", show);
show();
