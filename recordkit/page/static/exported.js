// The page of an HTML export: the player, on episodes that are inside the file.
import { button, choice, fill, isTyping, muted, problem, sleep, startThemes } from "./common.js";
import { change, currentState } from "./navigation.js";
import { number } from "./numbers.js";
import { Player } from "./player.js";
import { sizeOf } from "./keys.js";
import { TOTALS, readRectangle } from "./steps.js";

const MOST_TRIES = 1000;
const embedded = (id, type = "application/octet-stream") => fetch(`data:${type};base64,${document.getElementById(id).textContent}`);
const unpacked = async (id) => new Response((await embedded(id)).body.pipeThrough(new DecompressionStream("gzip")));

/** See steps.js for what a source is. */
class EmbeddedEpisode {
  constructor(about, index) {
    Object.assign(this, { about, index, loaded: new Map() });
  }

  whole(key, read) {
    if (!this.loaded.has(key)) this.loaded.set(key, unpacked(key === TOTALS ? `${this.index}-totals` : key.element).then(read));
    return this.loaded.get(key);
  }

  async numbers(key, start, stop, first, last) {
    const all = await this.whole(key, async (response) => readRectangle(await response.arrayBuffer(), 0, key, this.about.count, sizeOf(key)));
    const width = last - first;
    const values = new all.values.constructor((stop - start) * width);
    for (let row = start; row < stop; row++) values.set(all.values.subarray(row * all.width + first, row * all.width + last), (row - start) * width);
    return { values, present: all.present?.subarray(start, stop), width };
  }

  async texts(key, start, stop) {
    return (await this.whole(key, (response) => response.json())).slice(start, stop);
  }

  film(camera) {
    return new EmbeddedFilm(`${this.index}-film-${camera}`, this.about.films[camera]);
  }
}

/** A video with a frame for each position. It is never played: each frame is sought, so none is out of step. */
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

  /** On a busy machine, Chromium may still hold the frame from before a seek. The test works only there. */
  isBehind(position) {
    if (!navigator.userAgent.includes("Chrome")) return false;
    const frame = new VideoFrame(this.video);
    const held = Math.round((frame.timestamp * this.about.fps) / 1e6);
    frame.close();
    return held !== position;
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

const listed = document.getElementById("episodes");
const sides = Number(listed.dataset.sides);
const all = JSON.parse(listed.textContent).map((about, index) => ({ about, index }));
// What is shown at once: an episode, or a pair.
const episodes = all.filter(({ index }) => index % sides === 0).map(({ index }) => all.slice(index, index + sides));
const main = document.querySelector("main");
let [player, chosen] = [null, 0];

function turnTo(index) {
  if (episodes[index]) change({ view: "episode", episode: index, step: undefined });
}

function show() {
  const state = currentState();
  chosen = episodes[state.episode] ? Number(state.episode) : 0;
  player?.leave();
  player = new Player(state);
  const returns = (shown) => shown.map(({ about }) => number(about.total_reward)).join(" → ");
  const name = ([{ about }], index) => (sides > 1 ? `Pair ${index + 1}` : `${about.run} #${about.number}`);
  const titles = episodes.map((shown, index) => [index, `${name(shown, index)} · return ${returns(shown)}`]);
  const turn = (label, to) => button(label, () => turnTo(to), { disabled: !episodes[to] });
  if (episodes.length > 1) {
    fill(player.tools, turn("Previous", chosen - 1), choice("Episode", titles, chosen, turnTo), turn("Next", chosen + 1), muted(`${chosen + 1} of ${episodes.length}`));
  }
  fill(main, player.node);
  player.show(episodes[chosen].map(({ about, index }) => new EmbeddedEpisode(about, index))).catch((error) => main.prepend(problem(error.message)));
}

document.body.dataset.view = "episode";
startThemes();
addEventListener("popstate", show);
addEventListener("keydown", (event) => {
  if (isTyping(event)) return;
  const stride = { n: 1, j: 1, p: -1, k: -1 }[event.key];
  if (stride) turnTo(chosen + stride);
  else player.onKey(event);
});
show();
