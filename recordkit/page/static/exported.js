// The page of an HTML export: the player, on episodes that are inside the file.
import { button, choice, fill, isTyping, muted, problem, sleep, startThemes } from "./common.js";
import { sizeOf } from "./keys.js";
import { change, currentState, go, STRIDES } from "./navigation.js";
import { number } from "./numbers.js";
import { Player } from "./player.js";
import { readRectangle, TOTALS } from "./steps.js";
import { Verdict } from "./verdict.js";

const MOST_TRIES = 1000;
const embedded = (id, type = "application/octet-stream") =>
  fetch(`data:${type};base64,${document.getElementById(id).textContent}`);
const unpacked = async (id) => new Response((await embedded(id)).body.pipeThrough(new DecompressionStream("gzip")));

/** A source (see steps.js) that reads an episode from the elements of this file. */
class EmbeddedEpisode {
  constructor(about, index) {
    this.about = about;
    this.index = index;
    this.loaded = new Map();
  }

  loadKey(key, read) {
    if (!this.loaded.has(key))
      this.loaded.set(key, unpacked(key === TOTALS ? `${this.index}-totals` : key.element).then(read));
    return this.loaded.get(key);
  }

  async numbers(key, start, stop, first, last) {
    const rectangle = await this.loadKey(key, async (response) =>
      readRectangle(await response.arrayBuffer(), 0, key, this.about.count, sizeOf(key)),
    );
    const width = last - first;
    const values = new rectangle.values.constructor((stop - start) * width);
    for (let row = start; row < stop; row++) {
      const offset = row * rectangle.width;
      values.set(rectangle.values.subarray(offset + first, offset + last), (row - start) * width);
    }
    return { values, present: rectangle.present?.subarray(start, stop), width };
  }

  async texts(key, start, stop) {
    return (await this.loadKey(key, (response) => response.json())).slice(start, stop);
  }

  film(camera) {
    return new EmbeddedFilm(`${this.index}-film-${camera}`, this.about.films[camera]);
  }
}

/** A video with a frame for each position. The player seeks to each frame, so picture and values stay in step. */
class EmbeddedFilm {
  constructor(id, about) {
    this.about = about;
    this.video = document.createElement("video");
    this.ready = embedded(id, "video/mp4").then(async (response) => {
      const source = URL.createObjectURL(await response.blob());
      await this.until("loadeddata", () => Object.assign(this.video, { muted: true, preload: "auto", src: source }));
    });
  }

  until(event, start) {
    return new Promise((resolve, reject) => {
      this.video.addEventListener(event, resolve, { once: true });
      this.video.onerror = () => reject(new Error("This browser cannot play H.264 video."));
      start();
    });
  }

  /** On a busy machine, Chromium may still hold the frame from before a seek. This check works only in Chromium. */
  isBehind(position) {
    if (!navigator.userAgent.includes("Chrome")) return false;
    const frame = new VideoFrame(this.video);
    const heldPosition = Math.round((frame.timestamp * this.about.fps) / 1e6);
    frame.close();
    return heldPosition !== position;
  }

  async get(position) {
    const { steps, fps, size } = this.about;
    if (steps[position] === null) return null;
    await this.ready;
    await this.until("seeked", () => (this.video.currentTime = (position + 0.5) / fps));
    for (let tries = 0; this.isBehind(position); tries++) {
      if (tries === MOST_TRIES) throw new Error("This browser did not reach that frame.");
      await sleep(5);
    }
    return { image: await createImageBitmap(this.video, 0, 0, size[1], size[0]), step: steps[position], isExact: true };
  }
}

const episodes = JSON.parse(document.getElementById("episodes").textContent);
const comparison = JSON.parse(document.getElementById("comparison").textContent);
// What Previous and Next go through. Each entry has the index of one episode, or the two indices of a pair.
const entries = comparison
  ? comparison.pairs.map((_, index) => [2 * index, 2 * index + 1])
  : episodes.map((_, index) => [index]);
const verdict = comparison && new Verdict();
const main = document.querySelector("main");
let [player, chosen] = [null, -1];

function turnTo(index) {
  if (entries[index]) change({ view: "episode", episode: index, step: undefined, zoom: undefined, range: undefined });
}

function titleOf(indices, index) {
  const name = comparison ? `Pair ${index + 1}` : `${episodes[index].run} #${episodes[index].number}`;
  return `${name} · return ${indices.map((episode) => number(episodes[episode].total_reward)).join(" → ")}`;
}

function showEpisode(state) {
  chosen = entries[state.episode] ? Number(state.episode) : 0;
  player = new Player(state);
  const titles = entries.map((indices, index) => [index, titleOf(indices, index)]);
  const turn = (label, to) => button(label, () => turnTo(to), { disabled: !entries[to] });
  const other = !comparison && episodes[state.beside] ? [Number(state.beside)] : [];
  const neighbourControls = [
    turn("Previous", chosen - 1),
    choice("Episode", titles, chosen, turnTo),
    turn("Next", chosen + 1),
    muted(`${chosen + 1} of ${entries.length}`),
  ];
  const beside =
    !comparison &&
    choice("Compare with", [["", "Compare with…"], ...titles], other[0] ?? "", (index) =>
      change({ view: "episode", beside: index }),
    );
  fill(
    player.tools,
    comparison && button("‹ Comparison", () => go({ view: "compare" }), { title: "Escape" }),
    entries.length > 1 && [neighbourControls, beside],
  );
  fill(main, player.node);
  player
    .show([...entries[chosen], ...other].map((index) => new EmbeddedEpisode(episodes[index], index)))
    .catch((error) => main.prepend(problem(error.message)));
}

function show() {
  const state = currentState();
  player?.leave();
  [player, chosen] = [null, -1];
  document.body.dataset.view = comparison && state.view !== "episode" ? "compare" : "episode";
  if (document.body.dataset.view === "episode") return showEpisode(state);
  fill(main, verdict.node);
  verdict.show(comparison, (episode) => ({ view: "episode", episode }));
}

startThemes();
addEventListener("popstate", show);
addEventListener("keydown", (event) => {
  if (isTyping(event)) return;
  const key = event.key.toLowerCase();
  if (STRIDES.has(key)) turnTo(chosen + STRIDES.get(key));
  else if (key === "escape" && comparison) go({ view: "compare" });
  else player?.onKey(event);
});
show();
